#include "plugins.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "../sha256.h"
#include "logger.h"

namespace enginesmith {
namespace {

std::string hashOfLibrary(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::vector<char> chunk(1 << 20);
    Sha256 hash;
    while (file.read(chunk.data(), static_cast<std::streamsize>(chunk.size())) || file.gcount()) {
        hash.update({chunk.data(), static_cast<std::size_t>(file.gcount())});
    }
    if (!file.eof())
        fail(ERROR_INVALID_INPUT, concat("the plugin library ", path, " cannot be read"), "check the path");
    return hash.hex();
}

std::size_t creatorCount() {
    std::int32_t count = 0;
    getPluginRegistry()->getAllCreators(&count);
    return static_cast<std::size_t>(count);
}

// A library exports a list of its plugins, or else registers them itself as it is loaded.
void registerPlugins(const PluginLibrary& library, const std::string& path, bool isFirstTry) {
    const bool wasOpen = isFirstTry && dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    const std::size_t before = creatorCount();
    Logger::shared().take();
    void* const handle = dlopen(path.c_str(), RTLD_NOW);
    if (!handle) {
        fail(ERROR_INCOMPATIBLE_ENGINE, concat("the plugin library cannot be loaded: ", dlerror()),
             "compile it for this platform and this TensorRT, and put the libraries that it needs on LD_LIBRARY_PATH");
    }
    if (creatorCount() == before && (dlsym(handle, "getCreators") || dlsym(handle, "getPluginCreators"))) {
        getPluginRegistry()->loadLibrary(path.c_str());
    }
    const std::string errors = Logger::shared().take();
    if (wasOpen || creatorCount() >= before + library.plugins.size()) return;  // the program may have loaded it itself
    fail(ERROR_INCOMPATIBLE_ENGINE,
         concat("the library ", path, " registered no ", join(library.plugins, ", "), errors),
         "no library loaded before it may have a plugin of the same name and version");
}

}  // namespace

void loadPlugins(const std::vector<PluginLibrary>& needed, const std::vector<std::string>& files) {
    if (needed.empty()) return;
    std::map<std::string, std::string> given;
    for (const std::string& file : files) given[hashOfLibrary(file)] = file;
    for (const PluginLibrary& library : needed) {
        if (given.count(library.sha256)) continue;
        const auto describe = [](const auto& each) { return concat("; ", each.second, " has ", each.first); };
        fail(ERROR_INCOMPATIBLE_ENGINE,
             concat("the engine needs the plugin library with ", join(library.plugins, ", "), ", whose SHA-256 is ",
                    library.sha256, join(given, "", describe)),
             "pass the file that compile was given, in Options::plugins");
    }
    static std::mutex mutex;
    static std::map<std::string, bool> registered;  // one that failed may still be open, and must fail again
    const std::lock_guard<std::mutex> lock(mutex);
    for (const PluginLibrary& library : needed) {
        const bool isFirstTry = !registered.count(library.sha256);
        if (registered[library.sha256]) continue;
        registerPlugins(library, std::filesystem::absolute(given[library.sha256]), isFirstTry);
        registered[library.sha256] = true;
    }
}

}  // namespace enginesmith
