#include "bundle.h"

#include <archive.h>
#include <archive_entry.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string_view>

#include "error.h"
#include "sha256.h"

namespace enginesmith {
namespace {

namespace fs = std::filesystem;

constexpr unsigned CHUNK_BYTES = 1 << 20;
constexpr std::int64_t MAX_MANIFEST_BYTES = 16 << 20;
constexpr const char* SPACE_REMEDY = "set TMPDIR to a writable folder with room for the engine";

struct Entry {
    std::string name;
    bool isFile;
    std::int64_t size;
};

// One pass over the tar, from the start of the file. zlib undoes the gzip, because libarchive would skip its checksum,
// and that checksum is all that covers the manifest.
class Archive {
public:
    Archive(std::FILE* file, const std::string& path) : path_(path) {
        const int descriptor = dup(fileno(file));
        if (lseek(descriptor, 0, SEEK_SET) != 0) refuse(std::strerror(errno));
        gzip_.reset(gzdopen(descriptor, "rb"));
        if (!gzip_ || !handle_) throw std::bad_alloc();
        gzbuffer(gzip_.get(), CHUNK_BYTES / 8);
        if (gzdirect(gzip_.get())) refuse("not a gzip file");
        archive_read_support_format_tar(handle_.get());
        check(archive_read_open(handle_.get(), this, nullptr, inflateNext, nullptr));
    }

    // The next entry that is not a folder.
    std::optional<Entry> next() {
        archive_entry* entry = nullptr;
        do {
            const int result = archive_read_next_header(handle_.get(), &entry);
            if (result == ARCHIVE_EOF) return std::nullopt;
            if (result != ARCHIVE_WARN) check(result);  // a name that the locale cannot show is only a warning
        } while (archive_entry_filetype(entry) == AE_IFDIR);
        const char* stored = archive_entry_pathname(entry);
        std::string name = stored ? stored : "";
        if (name.rfind("./", 0) == 0) name.erase(0, 2);
        const bool isFile = archive_entry_filetype(entry) == AE_IFREG && !archive_entry_hardlink(entry);
        return Entry{name, isFile, archive_entry_size(entry)};
    }

    // The next piece of the current entry; empty at its end.
    std::string_view read() {
        const la_ssize_t size = archive_read_data(handle_.get(), chunk_.data(), chunk_.size());
        check(size);
        return {chunk_.data(), static_cast<std::size_t>(size)};
    }

    // Reads on to gzip's own length and checksum.
    void finish() {
        const void* ignored = nullptr;
        la_ssize_t size = 0;
        do {
            size = inflateNext(handle_.get(), this, &ignored);
            check(size);
        } while (size > 0);
    }

private:
    static la_ssize_t inflateNext(archive* handle, void* context, const void** bytes) {
        Archive& self = *static_cast<Archive*>(context);
        *bytes = self.inflated_.data();
        const int size = gzread(self.gzip_.get(), self.inflated_.data(), CHUNK_BYTES);
        int error = Z_OK;
        gzerror(self.gzip_.get(), &error);
        if (error == Z_OK) return size;
        archive_set_error(handle, EIO, "%s", error == Z_BUF_ERROR ? "it ends too soon" : "its gzip stream is damaged");
        return ARCHIVE_FATAL;
    }

    void check(la_ssize_t result) const {
        if (result >= ARCHIVE_OK) return;
        const char* cause = archive_error_string(handle_.get());
        refuse(cause ? cause : "unreadable");
    }

    [[noreturn]] void refuse(const char* cause) const {
        fail(ERROR_INVALID_INPUT, concat(path_, " is cut off or is not a bundle (", cause, ")"), BUNDLE_REMEDY);
    }

    const std::string& path_;
    std::vector<char> inflated_ = std::vector<char>(CHUNK_BYTES);
    std::vector<char> chunk_ = std::vector<char>(CHUNK_BYTES);
    std::unique_ptr<gzFile_s, int (*)(gzFile)> gzip_{nullptr, gzclose};
    std::unique_ptr<archive, int (*)(archive*)> handle_{archive_read_new(), archive_read_free};
};

// Whether `name`, joined to a folder, stays below it on every platform.
bool isContained(std::string name) {
    for (char& letter : name) {
        if (letter == '\\') letter = '/';
    }
    const bool isAnchored = name.empty() || name[0] == '/' || (name.size() > 1 && name[1] == ':');
    return !isAnchored && name.find('\0') == std::string::npos && ("/" + name + "/").find("/../") == std::string::npos;
}

// Reads the current entry into `target`, if there is one, and returns its SHA-256.
std::string copyEntry(Archive& archive, const std::optional<fs::path>& target) {
    std::ofstream output;
    if (target) {
        std::error_code seenAsAFailedWrite;
        fs::create_directories(target->parent_path(), seenAsAFailedWrite);
        output.open(*target, std::ios::binary);
    }
    Sha256 hash;
    for (std::string_view chunk; !(chunk = archive.read()).empty();) {
        hash.update(chunk);
        if (target && !output.write(chunk.data(), static_cast<std::streamsize>(chunk.size())).flush()) {
            fail(ERROR_EXECUTION_FAILED, concat("cannot write ", target->string(), ": ", std::strerror(errno)),
                 SPACE_REMEDY);
        }
    }
    return hash.hex();
}

std::FILE* openFile(const std::string& path) {
    std::error_code error;
    if (!fs::is_regular_file(path, error)) {
        const char* problem = fs::exists(path, error) ? " is not a file" : " does not exist";
        fail(ERROR_INVALID_INPUT, concat("the bundle ", path, problem), "check the path");
    }
    std::FILE* file = std::fopen(path.c_str(), "rbe");
    if (!file) fail(ERROR_INVALID_INPUT, concat("the bundle ", path, " cannot be read"), "check its permissions");
    return file;
}

}  // namespace

Bundle::Bundle(const std::string& path) : path_(path), file_(openFile(path), std::fclose) {
    Archive archive(file_.get(), path_);
    const std::optional<Entry> first = archive.next();
    if (!first || !first->isFile || first->name != "manifest.json" || first->size > MAX_MANIFEST_BYTES) {
        fail(ERROR_INVALID_INPUT, path + " is not a bundle: it does not start with manifest.json",
             "pass the file that compile wrote");
    }
    std::string text;
    for (std::string_view chunk; !(chunk = archive.read()).empty();) text += chunk;
    manifest_ = parseManifest(text, "the bundle " + path);
}

void Bundle::check(const std::optional<std::string>& engineFolder) const {
    const auto refuse = [&](const std::string& problem) {
        fail(ERROR_INVALID_INPUT, concat("the bundle ", path_, " ", problem), BUNDLE_REMEDY);
    };
    Archive archive(file_.get(), path_);
    archive.next();  // the manifest
    std::map<std::string, Member> missing = manifest_.members;
    while (const std::optional<Entry> entry = archive.next()) {
        const std::string& name = entry->name;
        const auto member = missing.find(name);
        if (!entry->isFile || member == missing.end()) refuse("holds '" + name + "', which its manifest does not list");
        if (!isContained(name)) refuse("names '" + name + "', which lies outside its folder");
        std::optional<fs::path> target;
        if (engineFolder && name.rfind(manifest_.engine, 0) == 0) target = fs::path(*engineFolder) / name;
        if (entry->size != member->second.size || copyEntry(archive, target) != member->second.sha256) {
            refuse("is damaged: " + name + " does not match its SHA-256");
        }
        missing.erase(member);
    }
    if (!manifest_.members.count(manifest_.engine)) missing.emplace(manifest_.engine, Member{});
    if (!missing.empty()) {
        refuse("is cut off: it lacks " + join(missing, ", ", [](const auto& member) { return member.first; }));
    }
    archive.finish();
}

TemporaryFolder::TemporaryFolder() {
    const char* setting = std::getenv("TMPDIR");
    const std::string parent = setting && *setting ? setting : "/tmp";
    path_ = parent + "/enginesmith-XXXXXX";
    if (!mkdtemp(path_.data())) {
        fail(ERROR_EXECUTION_FAILED, concat("cannot make a folder in ", parent, ": ", std::strerror(errno)),
             SPACE_REMEDY);
    }
}

TemporaryFolder::~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
}

}  // namespace enginesmith
