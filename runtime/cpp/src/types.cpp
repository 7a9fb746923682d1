#include "types.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <ostream>

#include "error.h"

namespace enginesmith {
namespace {

struct TypeFacts {
    const char* name;
    std::size_t size;
};

// In the order of DataType.
constexpr std::array<TypeFacts, 13> TYPES{{
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
}};

template <typename T>
T elementAt(const TensorView& tensor, std::size_t index) {
    T value;
    std::memcpy(&value, static_cast<const char*>(tensor.bytes) + index * sizeof(T), sizeof(T));
    return value;
}

}  // namespace

const char* toString(DataType type) { return TYPES.at(static_cast<std::size_t>(type)).name; }

std::size_t elementSize(DataType type) { return TYPES.at(static_cast<std::size_t>(type)).size; }

Value hostValue(DataType type, const Shape& shape) {
    Value value{{type, shape}, nullptr};
    value.memory.reset(std::calloc(std::max<std::size_t>(value.view.size(), 1), elementSize(type)), std::free);
    if (!value.memory) throw std::bad_alloc();
    value.view.bytes = value.memory.get();
    return value;
}

bool overlap(const void* first, std::size_t firstBytes, const void* second, std::size_t secondBytes) {
    const auto a = reinterpret_cast<std::uintptr_t>(first), b = reinterpret_cast<std::uintptr_t>(second);
    return std::max(a, b) < std::min(a + firstBytes, b + secondBytes);
}

std::optional<DataType> parseDataType(const std::string& name) {
    for (std::size_t index = 0; index < TYPES.size(); ++index) {
        if (name == TYPES[index].name) return static_cast<DataType>(index);
    }
    return std::nullopt;
}

std::int64_t integerAt(const TensorView& tensor, std::size_t index) {
    if (index < tensor.size()) {
        if (tensor.type == DataType::INT32) return elementAt<std::int32_t>(tensor, index);
        if (tensor.type == DataType::INT64) return elementAt<std::int64_t>(tensor, index);
    }
    fail(ERROR_EXECUTION_FAILED,
         concat("expected ", index + 1, " or more integers, and found ", toString(tensor.type), " ",
                toString(tensor.shape)),
         "the manifest does not describe this engine; compile again");
}

std::size_t Shape::elementCount() const {
    if (std::any_of(dims_.begin(), dims_.end(), [](std::int64_t size) { return size < 0; })) return SIZE_MAX;
    if (std::find(dims_.begin(), dims_.end(), 0) != dims_.end()) return 0;
    std::size_t count = 1;
    for (std::int64_t size : dims_) {
        if (count > SIZE_MAX / static_cast<std::size_t>(size)) return SIZE_MAX;
        count *= static_cast<std::size_t>(size);
    }
    return count;
}

std::string toString(const Shape& shape) { return "[" + join(shape.dims(), ", ") + "]"; }

const char* toString(StatusCode code) {
    switch (code) {
        case OK: return "OK";
        case ERROR_INVALID_INPUT: return "ERROR_INVALID_INPUT";
        case ERROR_INVALID_SHAPE: return "ERROR_INVALID_SHAPE";
        case ERROR_INVALID_VALUE: return "ERROR_INVALID_VALUE";
        case ERROR_NEWER_FORMAT: return "ERROR_NEWER_FORMAT";
        case ERROR_MISSING_BACKEND: return "ERROR_MISSING_BACKEND";
        case ERROR_INCOMPATIBLE_ENGINE: return "ERROR_INCOMPATIBLE_ENGINE";
        case ERROR_EXECUTION_FAILED: return "ERROR_EXECUTION_FAILED";
        case ERROR_CAPACITY_EXCEEDED: return "ERROR_CAPACITY_EXCEEDED";
    }
    return "ERROR_UNKNOWN";
}

std::ostream& operator<<(std::ostream& stream, const Status& status) {
    stream << toString(status.code());
    if (!status.message().empty()) stream << ": " << status.message();
    if (!status.hint().empty()) stream << "\nhint: " << status.hint();
    return stream;
}

}  // namespace enginesmith
