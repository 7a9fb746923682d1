// What the library needs of element types, beyond the public header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "enginesmith/tensor.h"

namespace enginesmith {

// A tensor, and a share in its memory. A backend reuses that memory only once every share is gone.
struct Value {
    TensorView view;
    std::shared_ptr<void> memory;
};

// With host memory of its own, filled with zeros.
Value hostValue(DataType type, const Shape& shape);

bool overlap(const void* first, std::size_t firstBytes, const void* second, std::size_t secondBytes);

std::optional<DataType> parseDataType(const std::string& name);

// Element `index` of a tensor that must hold 32- or 64-bit signed integers.
std::int64_t integerAt(const TensorView& tensor, std::size_t index);

}  // namespace enginesmith
