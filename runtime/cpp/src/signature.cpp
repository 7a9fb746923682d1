#include "signature.h"

#include <algorithm>

#include "error.h"

namespace enginesmith {
namespace {

// Where a symbol was first seen, and its size there.
struct Sighting {
    std::size_t symbol;
    std::size_t input;
    std::size_t axis;
    std::int64_t size;
};

std::string describe(const Range& range) {
    return concat(range.min, "..", range.opt ? concat(*range.opt, "..") : "", range.max);
}

std::string describe(const Step& step) {
    if (step.remainders == std::vector<std::int64_t>{0}) return concat("multiples of ", step.step);
    return concat("sizes that leave ", join(step.remainders, " or "), " when divided by ", step.step);
}

std::int64_t nearest(const Step& step, std::int64_t size, const Range& within) {
    for (std::int64_t distance = 0; distance < std::min(step.step, within.max - within.min + 1); ++distance) {
        for (std::int64_t other : {size - distance, size + distance}) {
            if (within.contains(other) && step.contains(other)) return other;
        }
    }
    return size;
}

std::string axisLabel(const Signature& signature, std::size_t input, std::size_t axis) {
    return concat(signature.label(input), ", axis ", input, ":", axis);
}

void checkSize(const Signature& signature, std::size_t input, std::size_t index, std::int64_t size) {
    const auto refuse = [&](const std::string& problem, const std::string& hint) {
        fail(ERROR_INVALID_SHAPE, concat(axisLabel(signature, input, index), ": size ", size, problem), hint);
    };
    const Axis& axis = signature.inputs[input].axes[index];
    if (!axis.symbol) {
        if (size != axis.size) {
            refuse(concat(", but the axis is fixed at ", axis.size),
                   "pass that size, or free the axis with --dynamic-dim at prepare");
        }
        return;
    }
    const Symbol& symbol = signature.symbols[*axis.symbol];
    const Range bounds = symbol.overall();
    if (!bounds.contains(size)) {
        refuse(" is outside the range " + describe(bounds),
               "pass a size in the range, or prepare again with a wider --dynamic-dim");
    }
    if (!symbol.step.contains(size)) {
        refuse(concat(" cannot run; in ", describe(bounds), " the model takes only ", describe(symbol.step)),
               concat("pad or crop to a valid size, such as ", nearest(symbol.step, size, bounds)));
    }
}

std::vector<Sighting> sizesOf(const Signature& signature, const std::vector<TensorView>& tensors) {
    std::vector<Sighting> seen;
    for (std::size_t input = 0; input < tensors.size(); ++input) {
        const std::vector<Axis>& axes = signature.inputs[input].axes;
        for (std::size_t axis = 0; axis < axes.size(); ++axis) {
            if (!axes[axis].symbol) continue;
            const Sighting here{*axes[axis].symbol, input, axis, tensors[input].shape[axis]};
            const auto first = std::find_if(seen.begin(), seen.end(),
                                            [&](const Sighting& other) { return other.symbol == here.symbol; });
            if (first == seen.end()) {
                seen.push_back(here);
            } else if (first->size != here.size) {
                fail(ERROR_INVALID_SHAPE,
                     concat(axisLabel(signature, input, axis), ": size ", here.size, " differs from size ", first->size,
                            " of ", axisLabel(signature, first->input, first->axis), ", and both are @",
                            signature.symbols[here.symbol].name),
                     "axes that share a symbol must be equal; give them different symbols to vary them apart");
            }
        }
    }
    return seen;
}

}  // namespace

bool Step::contains(std::int64_t size) const {
    return std::find(remainders.begin(), remainders.end(), size % step) != remainders.end();
}

Range Symbol::overall() const {
    Range bounds{ranges.front().min, std::nullopt, ranges.front().max};
    for (const Range& range : ranges) {
        bounds.min = std::min(bounds.min, range.min);
        bounds.max = std::max(bounds.max, range.max);
    }
    return bounds;
}

std::string Signature::label(std::size_t input) const { return concat("input ", input, " (", inputs[input].name, ")"); }

std::vector<DimRange> Signature::dimsRange(std::size_t input, std::optional<std::size_t> profile) const {
    if (profile && *profile >= profileCount) {
        fail(ERROR_INVALID_INPUT, concat("there is no profile ", *profile),
             concat("the profiles are 0..", profileCount - 1));
    }
    std::vector<DimRange> ranges;
    for (const Axis& axis : inputs[input].axes) {
        Range range{axis.size, std::nullopt, axis.size};
        if (axis.symbol) range = profile ? symbols[*axis.symbol].ranges[*profile] : symbols[*axis.symbol].overall();
        ranges.push_back({range.min, range.max});
    }
    return ranges;
}

void Signature::checkShape(std::size_t input, const Shape& shape) const {
    const std::vector<Axis>& axes = inputs[input].axes;
    if (shape.rank() != axes.size()) {
        const auto spell = [&](const Axis& axis) {
            return axis.symbol ? symbols[*axis.symbol].name : concat(axis.size);
        };
        fail(ERROR_INVALID_SHAPE,
             concat(label(input), " has rank ", shape.rank(), ", shape ", toString(shape), "; expected rank ",
                    axes.size()),
             concat("pass an array of shape [", join(axes, ", ", spell), "]"));
    }
    for (std::size_t axis = 0; axis < axes.size(); ++axis) checkSize(*this, input, axis, shape[axis]);
}

std::size_t Signature::chooseProfile(const std::vector<TensorView>& tensors) const {
    const std::vector<Sighting> sizes = sizesOf(*this, tensors);
    for (std::size_t profile = 0; profile < profileCount; ++profile) {
        const auto fits = [&](const Sighting& each) {
            return symbols[each.symbol].ranges[profile].contains(each.size);
        };
        if (std::all_of(sizes.begin(), sizes.end(), fits)) return profile;
    }
    std::vector<std::string> profiles;
    for (std::size_t profile = 0; profile < profileCount; ++profile) {
        const auto spell = [&](const Symbol& symbol) { return symbol.name + "=" + describe(symbol.ranges[profile]); };
        profiles.push_back(join(symbols, ", ", spell));
    }
    const auto spell = [&](const Sighting& each) { return concat(symbols[each.symbol].name, "=", each.size); };
    fail(ERROR_INVALID_SHAPE, "no profile takes " + join(sizes, ", ", spell),
         "the profiles are " + join(profiles, "; "));
}

}  // namespace enginesmith
