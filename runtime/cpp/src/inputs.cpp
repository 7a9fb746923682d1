#include "inputs.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "error.h"
#include "types.h"

namespace enginesmith {
namespace {

// The shortest text that reads back as `value`.
template <typename T>
std::string spell(T value) {
    char text[32];
    return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

template <typename T>
[[noreturn]] void doesNotFit(const std::string& label, T value, DataType narrower) {
    const char* type = toString(narrower);
    fail(ERROR_INVALID_VALUE, concat(label, " holds ", spell(value), ", which does not fit in ", type),
         concat("the engine takes this input as ", type, "; scale or clip it first"));
}

// The bits of the nearest float16, with ties to even. `value` is not a finite one beyond its range.
std::uint16_t halfBits(float value) {
    const float size = std::fabs(value);
    int bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    if (std::isfinite(value)) {
        // Below the least normal number the spacing stays the same. A mantissa that rounds up carries by itself.
        const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
        bits = ((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
    }
    return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

void narrowToHalf(const void* data, std::size_t count, std::vector<std::byte>& storage, const std::string& label) {
    constexpr float ROUNDS_TO_INFINITY = 65520;
    storage.resize(count * sizeof(std::uint16_t));
    for (std::size_t index = 0; index < count; ++index) {
        const float value = static_cast<const float*>(data)[index];
        if (std::isfinite(value) && std::fabs(value) >= ROUNDS_TO_INFINITY) doesNotFit(label, value, DataType::FLOAT16);
        reinterpret_cast<std::uint16_t*>(storage.data())[index] = halfBits(value);
    }
}

template <typename From, typename To>
void narrow(const void* data, std::size_t count, std::vector<std::byte>& storage, const std::string& label) {
    storage.resize(count * sizeof(To));
    To* narrowed = reinterpret_cast<To*>(storage.data());
    for (std::size_t index = 0; index < count; ++index) {
        const From value = static_cast<const From*>(data)[index];
        narrowed[index] = static_cast<To>(value);
        const bool lost =
            std::is_integral_v<To> ? narrowed[index] != value : std::isinf(narrowed[index]) && !std::isinf(value);
        if (lost) doesNotFit(label, value, dataTypeOf<To>());
    }
}

using Narrow = decltype(&narrow<double, float>);

// Null unless the source model took a wider type than the engine does.
Narrow narrowingOf(const InputSpec& spec) {
    if (spec.castFrom == DataType::FLOAT64 && spec.type == DataType::FLOAT32) return narrow<double, float>;
    if (spec.castFrom == DataType::INT64 && spec.type == DataType::INT32) return narrow<std::int64_t, std::int32_t>;
    if (spec.castFrom == DataType::FLOAT32 && spec.type == DataType::FLOAT16) return narrowToHalf;
    return nullptr;
}

void checkValues(const TensorView& tensor, const ValueRange& bounds, const std::string& label) {
    for (std::size_t index = 0; index < bounds.min.size(); ++index) {
        const std::int64_t value = integerAt(tensor, index);
        if (bounds.min[index] <= value && value <= bounds.max[index]) continue;
        fail(ERROR_INVALID_SHAPE,
             concat(label, tensor.shape.rank() ? concat(", element ", index) : "", ": value ", value,
                    " is outside the range ", bounds.min[index], "..", bounds.max[index]),
             "this input sets a shape; pass a value in the range, or compile again with an --npz that holds it");
    }
}

}  // namespace

Inputs::Inputs(const Signature& signature) : signature_(signature), given_(signature.inputs.size()) {
    for (std::size_t input = 0; input < given_.size(); ++input) {
        const InputSpec& spec = signature.inputs[input];
        std::vector<std::int64_t> dims;
        for (const Axis& axis : spec.axes) {
            dims.push_back(axis.size);
            if (!axis.symbol) continue;
            given_[input].shapeStatus = {ERROR_INVALID_SHAPE, signature.label(input) + " has a free axis and no shape",
                                         "call setInputShape before run"};
        }
        given_[input].dataStatus = {ERROR_INVALID_INPUT, signature.label(input) + " is missing",
                                    "call setInputData before run"};
        tensors_.push_back({spec.type, Shape(dims), nullptr});
    }
}

void Inputs::setShape(std::size_t input, const Shape& shape) {
    Given& given = given_[input];
    given.shapeStatus = guarded([&] {
        signature_.checkShape(input, shape);
        tensors_[input].shape = shape;
    });
    rethrow(given.shapeStatus);
}

void Inputs::setData(std::size_t input, DataType type, const void* data, std::size_t byteSize, bool onDevice) {
    Given& given = given_[input];
    given.dataStatus = guarded([&] {
        const InputSpec& spec = signature_.inputs[input];
        if (onDevice && spec.values) {
            fail(ERROR_INVALID_INPUT, signature_.label(input) + " sets a shape, so the host must read it",
                 "pass it with setInputData");
        }
        const bool narrows = !onDevice && narrowingOf(spec) != nullptr;
        if (type != spec.type && !(narrows && type == spec.castFrom)) {
            fail(ERROR_INVALID_SHAPE,
                 concat(signature_.label(input), " has type ", toString(type), "; expected ", toString(spec.type),
                        narrows ? concat(" or ", toString(*spec.castFrom)) : ""),
                 concat("pass elements of type ", toString(spec.type)));
        }
        if (byteSize && (!data || reinterpret_cast<std::uintptr_t>(data) % elementSize(type))) {
            fail(ERROR_INVALID_INPUT, signature_.label(input) + " has a null or misaligned address",
                 concat("pass an address that is a multiple of ", elementSize(type)));
        }
        given.type = type;
        given.data = data;
        given.byteSize = byteSize;
        tensors_[input].onDevice = onDevice;
    });
    rethrow(given.dataStatus);
}

std::size_t Inputs::check(std::vector<TensorView>& tensors, const std::vector<std::optional<Value>>* state) {
    tensors = tensors_;
    std::vector<bool> isState(given_.size()), lacking(given_.size());
    for (std::size_t link = 0; state && link < state->size(); ++link) {
        const std::size_t input = signature_.state[link].input;
        isState[input] = true;
        lacking[input] = !(*state)[link];
        if ((*state)[link]) tensors[input] = (*state)[link]->view;
    }
    for (std::size_t input = 0; input < given_.size(); ++input) {
        if (isState[input]) continue;
        rethrow(given_[input].dataStatus);
        rethrow(given_[input].shapeStatus);
    }
    addZeros(tensors, lacking);
    for (std::size_t input = 0; input < given_.size(); ++input) {
        if (isState[input]) signature_.checkShape(input, tensors[input].shape);
    }
    const std::size_t profile = signature_.chooseProfile(tensors);
    for (std::size_t input = 0; input < given_.size(); ++input) {
        if (!isState[input]) tensors[input] = converted(input);
    }
    return profile;
}

void Inputs::addZeros(std::vector<TensorView>& tensors, const std::vector<bool>& lacking) {
    zeros_.clear();
    if (std::find(lacking.begin(), lacking.end(), true) == lacking.end()) return;
    std::vector<std::int64_t> sizes(signature_.symbols.size());
    std::vector<bool> isGiven(sizes.size());
    for (std::size_t input = 0; input < tensors.size(); ++input) {
        const std::vector<Axis>& axes = signature_.inputs[input].axes;
        for (std::size_t axis = 0; !lacking[input] && axis < std::min(axes.size(), tensors[input].shape.rank());
             ++axis) {
            if (!axes[axis].symbol) continue;
            sizes[*axes[axis].symbol] = tensors[input].shape[axis];
            isGiven[*axes[axis].symbol] = true;
        }
    }
    signature_.follow(sizes);
    for (std::size_t input = 0; input < tensors.size(); ++input) {
        if (!lacking[input]) continue;
        const std::vector<DimRange> ranges = signature_.dimsRange(input, std::nullopt);
        Shape& shape = tensors[input].shape;
        for (std::size_t axis = 0; axis < ranges.size(); ++axis) {
            const std::optional<std::size_t> symbol = signature_.inputs[input].axes[axis].symbol;
            if (!symbol) continue;
            shape[axis] = sizes[*symbol];
            if (isGiven[*symbol] || (ranges[axis].min <= shape[axis] && shape[axis] <= ranges[axis].max)) continue;
            fail(ERROR_INVALID_SHAPE,
                 concat(signature_.axisLabel(input, axis), ": state with no initial value starts at size ", shape[axis],
                        ", which is outside the range ", ranges[axis].min, "..", ranges[axis].max),
                 "set a value for it, or prepare again with a range that starts at 0");
        }
        tensors[input] = zeros_.emplace_back(hostValue(tensors[input].type, shape)).view;
    }
}

const TensorView& Inputs::converted(std::size_t input) {
    const InputSpec& spec = signature_.inputs[input];
    Given& given = given_[input];
    TensorView& tensor = tensors_[input];
    const std::size_t width = elementSize(given.type);
    if (given.byteSize % width || given.byteSize / width != tensor.size()) {
        fail(ERROR_INVALID_SHAPE,
             concat(signature_.label(input), " has ", given.byteSize, " bytes of data, and its shape ",
                    toString(tensor.shape), " needs ", tensor.size(), " elements of ", width, " bytes"),
             "set the shape and the data of the same frame");
    }
    tensor.bytes = given.data;
    if (given.type != spec.type) {
        narrowingOf(spec)(given.data, tensor.size(), given.narrowed, signature_.label(input));
        tensor.bytes = given.narrowed.data();
    }
    if (spec.values) checkValues(tensor, *spec.values, signature_.label(input));
    return tensor;
}

}  // namespace enginesmith
