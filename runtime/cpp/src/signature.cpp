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

void checkSize(const Signature& signature, std::size_t input, std::size_t index, std::int64_t size) {
    const auto refuse = [&](const std::string& problem, const std::string& hint) {
        fail(ERROR_INVALID_SHAPE, concat(signature.axisLabel(input, index), ": size ", size, problem), hint);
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

// In the order of Signature::symbols, which is that in which the inputs name them.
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
                     concat(signature.axisLabel(input, axis), ": size ", here.size, " differs from size ", first->size,
                            " of ", signature.axisLabel(first->input, first->axis), ", and both are @",
                            signature.symbols[here.symbol].name),
                     "axes that share a symbol must be equal; give them different symbols to vary them apart");
            }
        }
    }
    return seen;
}

std::string describe(const Signature& signature, const Relation& relation) {
    const std::string terms = join(relation.terms, "+", [&](const auto& term) {
        return (term.second == 1 ? "" : concat(term.second, "*")) + signature.symbols[term.first].name;
    });
    return relation.constant ? concat(terms, relation.constant > 0 ? "+" : "", relation.constant) : terms;
}

void checkRelations(const Signature& signature, const std::vector<Sighting>& seen) {
    std::vector<std::int64_t> sizes;
    for (const Sighting& each : seen) sizes.push_back(each.size);
    for (const Relation& relation : signature.relations) {
        const Sighting& follower = seen[relation.symbol];
        const std::int64_t needed = relation.of(sizes);
        if (follower.size == needed) continue;
        const auto spell = [&](const auto& term) {
            return concat(signature.symbols[term.first].name, "=", sizes[term.first]);
        };
        fail(ERROR_INVALID_SHAPE,
             concat(signature.axisLabel(follower.input, follower.axis), ": size ", follower.size, ", but it must be ",
                    describe(signature, relation), ", which is ", needed, " at ", join(relation.terms, ", ", spell)),
             concat("pass size ", needed, " on that axis"));
    }
}

}  // namespace

std::int64_t Relation::of(const std::vector<std::int64_t>& sizes) const {
    std::int64_t total = constant;
    // Capped far above any size, so that a long sum cannot overflow.
    for (const auto& [leader, factor] : terms) total = std::min(total + factor * sizes[leader], INT64_MAX / 2);
    return total;
}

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

std::string Signature::axisLabel(std::size_t input, std::size_t axis) const {
    return concat(label(input), ", axis ", input, ":", axis);
}

void Signature::follow(std::vector<std::int64_t>& sizes) const {
    for (const Relation& relation : relations) sizes[relation.symbol] = relation.of(sizes);
}

std::vector<DimRange> Signature::dimsRange(std::size_t input, std::optional<std::size_t> profile) const {
    if (profile && *profile >= profileCount) {
        fail(ERROR_INVALID_INPUT, concat("there is no profile ", *profile),
             concat("the profiles are 0..", profileCount - 1));
    }
    std::vector<Range> own;
    std::vector<std::int64_t> low, high;
    for (const Symbol& symbol : symbols) {
        own.push_back(profile ? symbol.ranges[*profile] : symbol.overall());
        low.push_back(own.back().min);
        high.push_back(own.back().max);
    }
    follow(low);
    follow(high);
    std::vector<DimRange> ranges;
    for (const Axis& axis : inputs[input].axes) {
        DimRange range{axis.size, axis.size};
        if (const auto at = axis.symbol) range = {std::max(low[*at], own[*at].min), std::min(high[*at], own[*at].max)};
        ranges.push_back(range);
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
    checkRelations(*this, sizes);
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
