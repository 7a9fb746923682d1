#include "enginesmith/engine.h"

#include "backend.h"
#include "bundle.h"
#include "error.h"
#include "inputs.h"
#include "types.h"

namespace enginesmith {
namespace {

std::unique_ptr<Backend> loadBackend(const Manifest& manifest, [[maybe_unused]] const Options& options,
                                     [[maybe_unused]] const Unpack& unpack) {
    const std::string& backend = manifest.builtBy.backend;
#ifdef ENGINESMITH_ONNXRUNTIME_LIBRARY
    if (backend == "cpu") return loadOnnxRuntime(manifest, options, unpack);
#endif
#ifdef ENGINESMITH_TENSORRT_BACKEND
    if (backend == ENGINESMITH_TENSORRT_BACKEND) return loadTensorRt(manifest, options, unpack);
#endif
    const char* option = backend == "cpu" ? "ONNXRUNTIME" : backend == "rtx" ? "TENSORRT_RTX" : "TENSORRT";
    fail(ERROR_MISSING_BACKEND, concat("the engine needs the ", backend, " backend, which this program lacks"),
         concat("configure it with -DENGINESMITH_WITH_", option, "=ON and build it again"));
}

template <typename Spec>
std::size_t indexOf(const std::vector<Spec>& specs, const TensorId& id, const char* kind) {
    for (std::size_t index = 0; index < specs.size(); ++index) {
        if (id.index ? *id.index == static_cast<std::int64_t>(index) : id.name == specs[index].name) return index;
    }
    std::size_t next = 0;
    const std::string listing =
        join(specs, ", ", [&](const Spec& spec) { return concat(next++, " (", spec.name, ")"); });
    fail(ERROR_INVALID_INPUT, concat("there is no ", kind, " ", id.index ? concat(*id.index) : "'" + id.name + "'"),
         concat("the ", kind, "s are ", specs.empty() ? "none" : listing));
}

template <typename Spec>
std::vector<TensorInfo> describe(const std::vector<Spec>& specs) {
    std::vector<TensorInfo> tensors;
    for (const Spec& spec : specs) tensors.push_back({spec.name, spec.type});
    return tensors;
}

std::string fillIn(std::string text, std::int64_t count, std::int64_t limit) {
    for (const auto& [key, value] : {std::pair<std::string, std::int64_t>{"{count}", count}, {"{limit}", limit}}) {
        for (std::size_t at; (at = text.find(key)) != std::string::npos;) text.replace(at, key.size(), concat(value));
    }
    return text;
}

void enforce(const Check& check, const TensorView& result) {
    const std::int64_t count = integerAt(result, 0);
    const std::int64_t limit = integerAt(result, 1);
    if (count > limit) fail(check.code, fillIn(check.message, count, limit), fillIn(check.hint, count, limit));
}

void dropPadding(TensorView& output, const std::string& name, std::int64_t rows) {
    const std::int64_t room = output.shape.rank() ? output.shape[0] : -1;
    if (rows < 0 || rows > room) {
        fail(ERROR_CAPACITY_EXCEEDED, concat("output ", name, " has ", rows, " rows, and room for ", room),
             "prepare again with --worst-case-capacity");
    }
    output.shape[0] = rows;
}

}  // namespace

struct Engine::State {
    State(const std::string& path, Options chosen) : bundle(path), options(std::move(chosen)) {}

    void load() {
        if (backend) return;
        std::optional<TemporaryFolder> folder;
        backend = loadBackend(bundle.manifest(), options, [&] {
            bundle.check(folder.emplace().path());
            return folder->path() + "/" + bundle.manifest().engine;
        });
    }

    void run() {
        hasOutputs = false;
        const std::size_t profile = inputs.check();
        load();
        backend->run(inputs.tensors(), profile, fetched);
        for (const Check& check : signature.checks) enforce(check, fetched[check.source]);
        for (std::size_t index = 0; index < outputs.size(); ++index) {
            const OutputSpec& spec = signature.outputs[index];
            outputs[index] = fetched[spec.source];
            if (spec.rowsFrom) dropPadding(outputs[index], spec.name, integerAt(fetched[*spec.rowsFrom], 0));
        }
        hasOutputs = true;
    }

    Bundle bundle;
    Options options;
    const Signature& signature = bundle.manifest().signature;
    Inputs inputs{signature};
    std::unique_ptr<Backend> backend;
    std::vector<TensorView> fetched = std::vector<TensorView>(signature.fetched.size());
    std::vector<TensorView> outputs = std::vector<TensorView>(signature.outputs.size());
    bool hasOutputs = false;
};

Engine::Engine() = default;
Engine::~Engine() = default;
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;

Engine::State& Engine::state() const {
    if (!state_) fail(ERROR_INVALID_INPUT, "no bundle is open", "call open first, and check its status");
    return *state_;
}

Status Engine::open(const std::string& bundle, const Options& options) {
    return guarded([&] {
        state_.reset();
        if (options.threads < 0) {
            fail(ERROR_INVALID_INPUT, concat("threads is ", options.threads),
                 "pass 1 or more, or 0 for one thread for each core");
        }
        auto opened = std::make_unique<State>(bundle, options);
        if (opened->bundle.manifest().builtBy.backend == "cpu") {
            // Loading checks the hashes too, which saves reading the bundle twice.
            const Status loaded = guarded([&] { opened->load(); });
            if (loaded != ERROR_MISSING_BACKEND) rethrow(loaded);
        }
        if (!opened->backend) opened->bundle.check();
        state_ = std::move(opened);
    });
}

Status Engine::load() {
    return guarded([&] { state().load(); });
}

std::vector<TensorInfo> Engine::inputs() const {
    return state_ ? describe(state_->signature.inputs) : std::vector<TensorInfo>{};
}

std::vector<TensorInfo> Engine::outputs() const {
    return state_ ? describe(state_->signature.outputs) : std::vector<TensorInfo>{};
}

std::size_t Engine::profileCount() const { return state_ ? state_->signature.profileCount : 0; }

Status Engine::getInputDimsRange(const TensorId& input, std::vector<DimRange>& ranges,
                                 std::optional<std::size_t> profile) const {
    return guarded([&] {
        ranges.clear();
        const Signature& signature = state().signature;
        ranges = signature.dimsRange(indexOf(signature.inputs, input, "input"), profile);
    });
}

Status Engine::setInputShape(const TensorId& input, const Shape& shape) {
    return guarded([&] { state().inputs.setShape(indexOf(state().signature.inputs, input, "input"), shape); });
}

Status Engine::setInputData(const TensorId& input, DataType type, const void* data, std::size_t byteSize) {
    return guarded(
        [&] { state().inputs.setData(indexOf(state().signature.inputs, input, "input"), type, data, byteSize); });
}

Status Engine::run() {
    return guarded([&] { state().run(); });
}

Status Engine::getOutput(const TensorId& output, TensorView& view) const {
    return guarded([&] {
        view = {DataType::FLOAT32, Shape::make(0), nullptr};
        const std::size_t index = indexOf(state().signature.outputs, output, "output");
        if (!state().hasOutputs) {
            fail(ERROR_INVALID_INPUT, "there are no outputs: the last run failed, or there was none",
                 "call run first, and check its status");
        }
        view = state().outputs[index];
    });
}

}  // namespace enginesmith
