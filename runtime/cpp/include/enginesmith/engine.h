// Open a bundle, ask for its ranges, and run it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "enginesmith/status.h"
#include "enginesmith/tensor.h"

namespace enginesmith {

// An input or output, by position or by name.
struct TensorId {
    template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
    TensorId(Integer position) : index(static_cast<std::int64_t>(position)) {}
    TensorId(const char* text) : name(text ? text : "") {}
    TensorId(std::string text) : name(std::move(text)) {}

    std::optional<std::int64_t> index;
    std::string name;
};

struct TensorInfo {
    std::string name;
    DataType type;
};

struct Options {
    // The CUDA device of a TensorRT engine.
    int gpu = 0;
    // The threads of a cpu engine; 0 leaves the choice to ONNX Runtime.
    int threads = 0;
    // The libonnxruntime to load, in place of the one that CMake found.
    std::string onnxRuntimeLibrary;
};

// One thread at a time may use an Engine. Engines are independent of each other.
class Engine {
public:
    Engine();
    ~Engine();
    Engine(Engine&&) noexcept;
    Engine& operator=(Engine&&) noexcept;

    // Checks every member's hash, and closes whatever was open. It needs no GPU and no backend, though a cpu engine
    // loads at once where ONNX Runtime is there.
    Status open(const std::string& bundle, const Options& options = {});
    // Holds what the engine was built for against this machine, and loads it. Otherwise the first run does.
    Status load();

    // These three are empty, or 0, while no bundle is open.
    std::vector<TensorInfo> inputs() const;
    std::vector<TensorInfo> outputs() const;
    std::size_t profileCount() const;

    // One range for each axis, over all profiles or in one.
    Status getInputDimsRange(const TensorId& input, std::vector<DimRange>& ranges,
                             std::optional<std::size_t> profile = std::nullopt) const;

    // The shape holds until it is set again, and an input with no free axis needs none. A refused shape or buffer
    // also fails every run until it is replaced, so the engine never runs on the one before it.
    Status setInputShape(const TensorId& input, const Shape& shape);

    // Row-major elements in host memory. They are read by each run and not copied here, so keep them alive.
    Status setInputData(const TensorId& input, DataType type, const void* data, std::size_t byteSize);

    template <typename T>
    Status setInputData(const TensorId& input, const T* data, std::size_t count) {
        return setInputData(input, dataTypeOf<T>(), data, count * sizeof(T));
    }

    template <typename T>
    Status setInputData(const TensorId& input, const std::vector<T>& data) {
        return setInputData(input, data.data(), data.size());
    }

    // A temporary would be gone before the run.
    template <typename T>
    Status setInputData(const TensorId& input, const std::vector<T>&& data) = delete;

    // Returns when the outputs are in host memory. A run that fails leaves no outputs.
    Status run();

    // The output at its true size. The view is valid until the next run or open, or the engine's end.
    Status getOutput(const TensorId& output, TensorView& view) const;

private:
    struct State;
    State& state() const;

    std::unique_ptr<State> state_;
};

}  // namespace enginesmith
