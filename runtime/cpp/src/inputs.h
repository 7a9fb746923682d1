// The shapes and buffers that a caller has set, and the checks that turn them into what a backend takes.
#pragma once

#include <cstddef>
#include <vector>

#include "signature.h"

namespace enginesmith {

class Inputs {
public:
    explicit Inputs(const Signature& signature);

    // Each keeps its refusal, for `check` to throw again until a good value replaces it.
    void setShape(std::size_t input, const Shape& shape);
    void setData(std::size_t input, DataType type, const void* data, std::size_t byteSize);

    // Makes `tensors` ready for a run, and returns the profile that takes them.
    std::size_t check();
    const std::vector<TensorView>& tensors() const { return tensors_; }

private:
    struct Given {
        Status shapeStatus;
        Status dataStatus;
        DataType type = DataType::FLOAT32;
        const void* data = nullptr;
        std::size_t byteSize = 0;
        std::vector<std::byte> narrowed;
    };

    void takeData(std::size_t input);

    const Signature& signature_;
    std::vector<Given> given_;
    std::vector<TensorView> tensors_;
};

}  // namespace enginesmith
