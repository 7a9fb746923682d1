// NumPy's .npy files. Failures throw std::runtime_error.
#pragma once

#include <enginesmith/tensor.h>

#include <string>
#include <vector>

namespace enginesmith {

// In row-major order and this machine's byte order, however the file stored it.
struct NpyArray {
    DataType type;
    Shape shape;
    std::vector<char> bytes;
};

NpyArray readNpy(const std::string& path);
void writeNpy(const std::string& path, const TensorView& tensor);

}  // namespace enginesmith
