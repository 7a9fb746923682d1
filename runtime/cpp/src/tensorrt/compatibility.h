// Whether this machine is what a TensorRT engine was built for.
#pragma once

#include <string>

#include "../manifest.h"
#include "enginesmith/engine.h"

namespace enginesmith {

// Throws ERROR_INCOMPATIBLE_ENGINE, with built-for against found, for another platform, release or GPU.
void requireCanRun(const BuiltBy& builtBy, const std::string& tensorRtVersion, int gpu);

// A plan loads on any GPU of its architecture, but its kernels were chosen for the model that built it.
void warnOfAnotherModel(const BuiltBy& builtBy, const Options& options);

}  // namespace enginesmith
