// Whether this machine is what a TensorRT engine was built for.
#pragma once

#include <string>

#include "../manifest.h"

namespace enginesmith {

// Throws ERROR_INCOMPATIBLE_ENGINE, with built-for against found, for another platform, release or GPU.
void requireCanRun(const BuiltBy& builtBy, const std::string& tensorRtVersion, int gpu);

}  // namespace enginesmith
