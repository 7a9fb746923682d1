// Reading a bundle: a gzip tar that opens with manifest.json.
#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

#include "manifest.h"

namespace enginesmith {

// Keeps the file open, so the engine that is unpacked belongs to the manifest even if the path is replaced meanwhile.
class Bundle {
public:
    explicit Bundle(const std::string& path);

    const Manifest& manifest() const { return manifest_; }
    // Checks every member against the manifest, and writes the engine and its weights to the folder, if given one.
    void check(const std::optional<std::string>& engineFolder = std::nullopt) const;

private:
    std::string path_;
    std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
    Manifest manifest_;
};

// A new private folder below TMPDIR, removed with its contents at the end of its scope.
class TemporaryFolder {
public:
    TemporaryFolder();
    ~TemporaryFolder();
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;

    const std::string& path() const { return path_; }

private:
    std::string path_;
};

}  // namespace enginesmith
