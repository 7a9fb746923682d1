#include "npy.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string_view>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the byte order is taken to be little-endian");

namespace enginesmith {
namespace {

constexpr std::string_view MAGIC = "\x93NUMPY";
constexpr std::size_t MAX_HEADER_BYTES = 1 << 16;
// In the order of DataType. NumPy has no letter for bfloat16, and stores it as two raw bytes.
constexpr std::array<std::string_view, 13> CODES{"b1", "i1", "i2", "i4", "i8", "u1", "u2",
                                                 "u4", "u8", "f2", "V2", "f4", "f8"};

// The header is a Python dict, such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }.
std::string valueOf(const std::string& header, const std::string& key, const char* openers, const char* closers) {
    const std::size_t colon = header.find(':', header.find("'" + key + "'"));
    const std::size_t opener = header.find_first_of(openers, colon);
    const std::size_t closer = opener == std::string::npos ? opener : header.find_first_of(closers, opener + 1);
    if (closer == std::string::npos) throw std::runtime_error("its header has no " + key);
    return header.substr(opener + 1, closer - opener - 1);
}

std::string readHeader(std::istream& file) {
    std::string start(MAGIC.size() + 2, '\0');
    file.read(start.data(), static_cast<std::streamsize>(start.size()));
    if (start.compare(0, MAGIC.size(), MAGIC) != 0) throw std::runtime_error("it is not a .npy file");
    const bool isVersion1 = start[MAGIC.size()] == 1;
    std::uint32_t length = 0;
    file.read(reinterpret_cast<char*>(&length), isVersion1 ? 2 : 4);
    std::string header(std::min<std::size_t>(length, MAX_HEADER_BYTES), '\0');
    if (!file.read(header.data(), static_cast<std::streamsize>(header.size())) || header.size() != length) {
        throw std::runtime_error("its header is cut off or too long");
    }
    return header;
}

DataType parseType(const std::string& description) {
    const auto code = std::find(CODES.begin(), CODES.end(), description.empty() ? "" : description.substr(1));
    if (code == CODES.end()) throw std::runtime_error("its type, " + description + ", is not a plain number");
    return static_cast<DataType>(code - CODES.begin());
}

Shape parseShape(std::string text) {
    std::replace(text.begin(), text.end(), ',', ' ');
    std::istringstream stream(text);
    std::vector<std::int64_t> dims;
    while (!(stream >> std::ws).eof()) {
        if (!(stream >> dims.emplace_back())) throw std::runtime_error("its shape is not a list of sizes");
    }
    return Shape(dims);
}

std::vector<char> toRowMajor(const NpyArray& array) {
    const std::size_t width = elementSize(array.type);
    const std::size_t count = array.shape.elementCount();
    std::vector<char> bytes(array.bytes.size());
    for (std::size_t source = 0; source < count; ++source) {
        std::size_t target = 0;
        std::size_t rest = source;
        for (std::int64_t dim : array.shape.dims()) {
            const auto size = static_cast<std::size_t>(dim);
            target = target * size + rest % size;
            rest /= size;
        }
        std::memcpy(&bytes[target * width], &array.bytes[source * width], width);
    }
    return bytes;
}

NpyArray readArray(std::istream& file) {
    const std::string header = readHeader(file);
    const std::string description = valueOf(header, "descr", "'[", "']");
    NpyArray array{parseType(description), parseShape(valueOf(header, "shape", "(", ")")), {}};
    const std::size_t width = elementSize(array.type);
    const std::streampos start = file.tellg();
    const auto byteSize = static_cast<std::size_t>(file.seekg(0, std::ios::end).tellg() - start);
    if (byteSize % width || byteSize / width != array.shape.elementCount()) {
        throw std::runtime_error("its length does not match its shape, " + toString(array.shape));
    }
    array.bytes.resize(byteSize);
    if (!file.seekg(start).read(array.bytes.data(), static_cast<std::streamsize>(byteSize))) {
        throw std::runtime_error("it is cut off");
    }
    if (description[0] == '>') {
        for (char* element = array.bytes.data(); element < array.bytes.data() + byteSize; element += width) {
            std::reverse(element, element + width);
        }
    }
    if (valueOf(header, "fortran_order", ":", ",}").find("True") != std::string::npos) array.bytes = toRowMajor(array);
    return array;
}

}  // namespace

NpyArray readNpy(const std::string& path) {
    try {
        std::ifstream file(path, std::ios::binary);
        if (!file) throw std::runtime_error(std::strerror(errno));
        return readArray(file);
    } catch (const std::runtime_error& error) {
        throw std::runtime_error("cannot read " + path + ": " + error.what());
    }
}

void writeNpy(const std::string& path, const TensorView& tensor) {
    std::string header = "{'descr': '<";
    header.append(CODES.at(static_cast<std::size_t>(tensor.type))).append("', 'fortran_order': False, 'shape': (");
    for (std::int64_t size : tensor.shape.dims()) header += std::to_string(size) + ",";
    header += ")}";
    // The data starts at a multiple of 64 bytes, after the magic, the version, the length and a newline.
    header.append(63 - (MAGIC.size() + 4 + header.size()) % 64, ' ').push_back('\n');
    std::ofstream file(path, std::ios::binary);
    file << MAGIC << '\1' << '\0' << static_cast<char>(header.size()) << static_cast<char>(header.size() >> 8)
         << header;
    file.write(static_cast<const char*>(tensor.bytes), static_cast<std::streamsize>(tensor.byteSize()));
    file.close();
    if (!file) throw std::runtime_error("cannot write " + path + ": " + std::strerror(errno));
}

}  // namespace enginesmith
