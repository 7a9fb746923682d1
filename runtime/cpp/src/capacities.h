// Chooses the room for each tensor whose rows depend on the data, as enginesmith_runtime/capacities.py does.
#pragma once

#include <cstdint>
#include <vector>

#include "signature.h"
#include "types.h"

namespace enginesmith {

// In both calls, the hidden inputs follow the signature's in `inputs`.
class Capacities {
public:
    explicit Capacities(const Signature& signature) : signature_(signature) {}

    // Adds the hidden inputs, with the room that the frame is expected to need.
    void addExpected(std::vector<TensorView>& inputs) const;
    // Gives an overflowed frame more room, and returns true. False when it fitted, or more room cannot be had.
    bool growAfter(std::vector<TensorView>& inputs, const std::vector<Value>& fetched);

private:
    struct Frame {
        double guess;
        double rows;
        double room;
    };

    double guess(const Capacity& capacity, const std::vector<TensorView>& inputs) const;

    const Signature& signature_;
    std::vector<Frame> last_;
};

}  // namespace enginesmith
