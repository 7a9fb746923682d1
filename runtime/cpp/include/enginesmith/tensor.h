// Element types, shapes, and views of an engine's outputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace enginesmith {

enum class DataType {
    BOOL,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
};

// NumPy's name for the type, such as "float32".
const char* toString(DataType type);
std::size_t elementSize(DataType type);

// The DataType of a C++ type. FLOAT16 and BFLOAT16 have none: pass those as bytes.
template <typename T>
constexpr DataType dataTypeOf() {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "tensors hold bool, integers, float or double");
    if constexpr (std::is_same_v<std::remove_cv_t<T>, bool>) {
        return DataType::BOOL;
    } else if constexpr (std::is_floating_point_v<T>) {
        return sizeof(T) == 4 ? DataType::FLOAT32 : DataType::FLOAT64;
    } else if constexpr (sizeof(T) == 1) {
        return std::is_signed_v<T> ? DataType::INT8 : DataType::UINT8;
    } else if constexpr (sizeof(T) == 2) {
        return std::is_signed_v<T> ? DataType::INT16 : DataType::UINT16;
    } else if constexpr (sizeof(T) == 4) {
        return std::is_signed_v<T> ? DataType::INT32 : DataType::UINT32;
    } else {
        return std::is_signed_v<T> ? DataType::INT64 : DataType::UINT64;
    }
}

class Shape {
public:
    // A scalar.
    Shape() = default;
    Shape(std::initializer_list<std::int64_t> dims) : dims_(dims) {}
    explicit Shape(std::vector<std::int64_t> dims) : dims_(std::move(dims)) {}

    template <typename... Sizes>
    static Shape make(Sizes... sizes) {
        static_assert((std::is_integral_v<Sizes> && ...), "sizes are integers");
        return Shape(std::vector<std::int64_t>{static_cast<std::int64_t>(sizes)...});
    }

    std::size_t rank() const { return dims_.size(); }
    const std::vector<std::int64_t>& dims() const { return dims_; }
    std::int64_t operator[](std::size_t axis) const { return dims_[axis]; }
    std::int64_t& operator[](std::size_t axis) { return dims_[axis]; }
    // SIZE_MAX where a size is negative or the product does not fit.
    std::size_t elementCount() const;

    bool operator==(const Shape& other) const { return dims_ == other.dims_; }
    bool operator!=(const Shape& other) const { return dims_ != other.dims_; }

private:
    std::vector<std::int64_t> dims_;
};

// As "[4217, 4]".
std::string toString(const Shape& shape);

// The sizes that one axis takes, both ends included. They are equal for a fixed axis.
struct DimRange {
    std::int64_t min = 0;
    std::int64_t max = 0;

    bool operator==(const DimRange& other) const { return min == other.min && max == other.max; }
    bool operator!=(const DimRange& other) const { return !(*this == other); }
};

// Elements in row-major order, in memory that the view does not own.
struct TensorView {
    DataType type = DataType::FLOAT32;
    Shape shape;
    const void* bytes = nullptr;
    // Whether `bytes` is an address on the engine's GPU.
    bool onDevice = false;

    std::size_t size() const { return shape.elementCount(); }
    std::size_t byteSize() const { return size() * elementSize(type); }

    // Null if the elements are not of type T.
    template <typename T>
    const T* data() const {
        return dataTypeOf<T>() == type ? static_cast<const T*>(bytes) : nullptr;
    }
};

}  // namespace enginesmith
