// What the library needs of element types, beyond the public header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "enginesmith/tensor.h"

namespace enginesmith {

std::optional<DataType> parseDataType(const std::string& name);

// Element `index` of a tensor that must hold 32- or 64-bit signed integers.
std::int64_t integerAt(const TensorView& tensor, std::size_t index);

}  // namespace enginesmith
