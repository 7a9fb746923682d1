// The parts of manifest.json that running needs.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "signature.h"

namespace enginesmith {

inline constexpr const char* BUNDLE_REMEDY = "download it again, or compile again";

struct PluginLibrary {
    std::string sha256;
    std::vector<std::string> plugins;
};

struct BuiltBy {
    std::string backend;  // cpu, tensorrt or rtx
    std::string version;
    std::string platform;
    std::vector<std::int64_t> computeCapabilities;
    std::string device;  // the GPU that the builder used, if it used one
    bool hardwareCompatible = false;
    bool versionCompatible = false;
    bool weightStreaming = false;
    std::optional<std::int32_t> dlaCore;
    std::vector<PluginLibrary> pluginLibraries;
};

struct Member {
    std::string sha256;
    std::int64_t size = 0;
};

struct Manifest {
    Signature signature;
    BuiltBy builtBy;
    std::string engine;
    std::map<std::string, Member> members;
};

// `source` names the bundle in errors. Unknown keys are ignored.
Manifest parseManifest(const std::string& text, const std::string& source);

}  // namespace enginesmith
