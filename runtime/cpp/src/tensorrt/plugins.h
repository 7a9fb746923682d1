// Users' libraries of TensorRT plugins. A library is known by its SHA-256, and stays loaded for good.
#pragma once

#include <string>
#include <vector>

#include "../manifest.h"

namespace enginesmith {

// Finds each library among the caller's files, and registers its plugins. Throws ERROR_INCOMPATIBLE_ENGINE.
void loadPlugins(const std::vector<PluginLibrary>& needed, const std::vector<std::string>& files);

}  // namespace enginesmith
