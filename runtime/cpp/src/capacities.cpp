#include "capacities.h"

#include <algorithm>
#include <cmath>

namespace enginesmith {
namespace {

constexpr double HEADROOM = 1.05;
constexpr double SLACK = 1.25;  // the last frame's room is kept while it is at most this many times what is needed
constexpr double SIZES_PER_DOUBLING = 16;
constexpr double LEAST_STEP = 16;

// Up to one of a few sizes, and no further than the ceiling.
double rounded(const Capacity& capacity, double rows) {
    const auto ceiling = static_cast<double>(capacity.max);
    const double whole = std::max(1.0, std::ceil(std::min(ceiling, rows)));
    const double step = std::max(LEAST_STEP, std::ldexp(1.0, std::ilogb(whole)) / SIZES_PER_DOUBLING);
    return std::min(std::ceil(whole / step) * step, ceiling);
}

TensorView hiddenInput(double room) { return {DataType::INT32, Shape::make(static_cast<std::int64_t>(room))}; }

}  // namespace

void Capacities::addExpected(std::vector<TensorView>& inputs) const {
    for (std::size_t index = 0; index < signature_.capacities.size(); ++index) {
        const Capacity& capacity = signature_.capacities[index];
        double rows = guess(capacity, inputs);
        double room = rounded(capacity, rows);
        if (!last_.empty()) {
            const Frame& last = last_[index];
            rows = last.rows * (rows / last.guess);
            room = rounded(capacity, rows * HEADROOM);
            if (rows <= last.room && last.room <= std::max(room, rows * SLACK)) room = last.room;
        }
        inputs.push_back(hiddenInput(room));
    }
}

bool Capacities::growAfter(std::vector<TensorView>& inputs, const std::vector<Value>& fetched) {
    const std::size_t first = signature_.inputs.size();
    std::vector<Frame> frames;
    bool canGrow = false;
    for (const Capacity& capacity : signature_.capacities) {
        const std::int64_t rows = integerAt(fetched[signature_.checks[capacity.check].source].view, 0);
        const std::int64_t room = inputs[first + frames.size()].shape[0];
        canGrow = canGrow || room < std::min(rows, capacity.max);
        frames.push_back({guess(capacity, inputs), static_cast<double>(rows), static_cast<double>(room)});
    }
    if (!canGrow) {
        last_ = frames;
        return false;
    }
    double shortfall = 1;
    for (std::size_t index = 0; index < frames.size(); ++index) {
        const Capacity& capacity = signature_.capacities[index];
        const Frame& frame = frames[index];
        const double rows = frame.rows * shortfall;  // rows that an earlier tensor dropped are missing from this count
        if (rows > frame.room) inputs[first + index] = hiddenInput(rounded(capacity, rows * HEADROOM));
        shortfall = std::max(shortfall, std::min(rows, static_cast<double>(capacity.max)) / frame.room);
    }
    return true;
}

double Capacities::guess(const Capacity& capacity, const std::vector<TensorView>& inputs) const {
    if (capacity.lines.empty() || !capacity.symbol) return static_cast<double>(capacity.opt);
    double size = 0;
    for (std::size_t input = 0; input < signature_.inputs.size(); ++input) {
        const std::vector<Axis>& axes = signature_.inputs[input].axes;
        for (std::size_t axis = 0; axis < axes.size(); ++axis) {
            if (axes[axis].symbol == capacity.symbol) size = static_cast<double>(inputs[input].shape[axis]);
        }
    }
    double least = HUGE_VAL;
    for (const auto& [slope, intercept] : capacity.lines) least = std::min(least, slope * size + intercept);
    return std::max(1.0, least);
}

}  // namespace enginesmith
