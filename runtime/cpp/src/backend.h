// What Engine needs of a backend. A backend gets inputs that are already checked.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "enginesmith/engine.h"
#include "manifest.h"

namespace enginesmith {

class Backend {
public:
    virtual ~Backend() = default;

    // Takes the signature's inputs, and fills one view for each of Signature::fetched. The backend owns their memory
    // until its next run.
    virtual void run(const std::vector<TensorView>& inputs, std::size_t profile, std::vector<TensorView>& fetched) = 0;
};

// Checks and unpacks the bundle, and returns the engine's path. A backend calls it once it knows that it can run here.
using Unpack = std::function<std::string()>;

// Each is defined only in a build that has its backend. `manifest` must outlive the result.
std::unique_ptr<Backend> loadOnnxRuntime(const Manifest& manifest, const Options& options, const Unpack& unpack);
std::unique_ptr<Backend> loadTensorRt(const Manifest& manifest, const Options& options, const Unpack& unpack);

}  // namespace enginesmith
