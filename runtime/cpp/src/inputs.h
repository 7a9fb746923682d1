// The shapes and buffers that a caller has set, and the checks that turn them into what a backend takes.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "signature.h"
#include "types.h"

namespace enginesmith {

class Inputs {
public:
    explicit Inputs(const Signature& signature);

    // Each keeps its refusal, for `check` to throw again until a good value replaces it.
    void setShape(std::size_t input, const Shape& shape);
    void setData(std::size_t input, DataType type, const void* data, std::size_t byteSize, bool onDevice);

    // Fills `tensors` for a run, and returns the profile that takes them. With `state`, which has an entry for each
    // link, the state's inputs come from there, and are zeros where it has no value.
    std::size_t check(std::vector<TensorView>& tensors, const std::vector<std::optional<Value>>* state);
    // One input whose shape and data were taken, in the engine's type.
    const TensorView& converted(std::size_t input);

private:
    struct Given {
        Status shapeStatus;
        Status dataStatus;
        DataType type = DataType::FLOAT32;
        const void* data = nullptr;
        std::size_t byteSize = 0;
        std::vector<std::byte> narrowed;
    };

    void addZeros(std::vector<TensorView>& tensors, const std::vector<bool>& lacking);

    const Signature& signature_;
    std::vector<Given> given_;
    std::vector<TensorView> tensors_;
    std::vector<Value> zeros_;
};

}  // namespace enginesmith
