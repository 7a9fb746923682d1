#include "inputs.h"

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

template <typename From, typename To>
void narrow(const void* data, std::size_t count, std::vector<std::byte>& storage, const std::string& label) {
    storage.resize(count * sizeof(To));
    To* narrowed = reinterpret_cast<To*>(storage.data());
    for (std::size_t index = 0; index < count; ++index) {
        const From value = static_cast<const From*>(data)[index];
        narrowed[index] = static_cast<To>(value);
        const bool lost =
            std::is_integral_v<To> ? narrowed[index] != value : std::isinf(narrowed[index]) && !std::isinf(value);
        if (lost) {
            const char* type = toString(dataTypeOf<To>());
            fail(ERROR_INVALID_VALUE, concat(label, " holds ", spell(value), ", which does not fit in ", type),
                 concat("the engine takes this input as ", type, "; scale or clip it first"));
        }
    }
}

using Narrow = decltype(&narrow<double, float>);

// Null unless the source model took a wider type than the engine does.
Narrow narrowingOf(const InputSpec& spec) {
    if (spec.castFrom == DataType::FLOAT64 && spec.type == DataType::FLOAT32) return narrow<double, float>;
    if (spec.castFrom == DataType::INT64 && spec.type == DataType::INT32) return narrow<std::int64_t, std::int32_t>;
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

void Inputs::setData(std::size_t input, DataType type, const void* data, std::size_t byteSize) {
    Given& given = given_[input];
    given.dataStatus = guarded([&] {
        const InputSpec& spec = signature_.inputs[input];
        const bool narrows = narrowingOf(spec) != nullptr;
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
    });
    rethrow(given.dataStatus);
}

std::size_t Inputs::check() {
    for (const Given& given : given_) {
        rethrow(given.dataStatus);
        rethrow(given.shapeStatus);
    }
    const std::size_t profile = signature_.chooseProfile(tensors_);
    for (std::size_t input = 0; input < given_.size(); ++input) takeData(input);
    return profile;
}

void Inputs::takeData(std::size_t input) {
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
}

}  // namespace enginesmith
