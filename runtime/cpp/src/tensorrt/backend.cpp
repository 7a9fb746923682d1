// The backend for TensorRT 10 and 11 and TensorRT for RTX. It uses only calls that all three have.
#include <NvInferRuntime.h>
#ifndef TRT_MAJOR_RTX
#include <NvInferPlugin.h>
#endif

#include <cstring>
#include <deque>
#include <fstream>
#include <string_view>

#include "../backend.h"
#include "binding.h"
#include "compatibility.h"
#include "logger.h"

namespace enginesmith {
namespace {

#ifdef TRT_MAJOR_RTX
constexpr std::string_view HEADERS = "rtx";
#else
constexpr std::string_view HEADERS = "tensorrt";
#endif
static_assert(HEADERS == ENGINESMITH_TENSORRT_BACKEND,
              "the headers of one TensorRT were found with the other's library");

std::vector<char> readFile(const std::string& path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    std::vector<char> bytes(file ? static_cast<std::size_t>(file.tellg()) : 0);
    if (!file.seekg(0).read(bytes.data(), static_cast<std::streamsize>(bytes.size()))) {
        fail(ERROR_EXECUTION_FAILED, "cannot read back " + path, "check the disk that TMPDIR is on");
    }
    return bytes;
}

class TensorRt final : public Backend {
public:
    // `gpu` is current.
    TensorRt(const Signature& signature, int gpu, const std::vector<char>& plan) : gpu_(gpu) {
        Logger::shared().take();
        runtime_.reset(trt::createInferRuntime(Logger::shared()));
        require(runtime_ != nullptr, "start");
#ifndef TRT_MAJOR_RTX
        // TensorRT does RoiAlign and accumulating scatters with plug-ins of its own.
        require(initLibNvInferPlugins(static_cast<trt::ILogger*>(&Logger::shared()), ""), "register its plug-ins");
#endif
        engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
        require(engine_ != nullptr, "load the engine");
        context_.reset(engine_->createExecutionContext());
        require(context_ != nullptr, "create an execution context");
        findBindings(signature);
    }

    ~TensorRt() override {
        // TensorRT's objects are destroyed with their GPU current.
        static_cast<void>(guarded([&] {
            const DeviceScope scope(gpu_);
            context_.reset();
            engine_.reset();
        }));
    }

    void run(const std::vector<TensorView>& inputs, std::size_t profile, std::vector<TensorView>& fetched) override {
        const DeviceScope scope(gpu_);
        const Status status = guarded([&] {
            selectProfile(static_cast<std::int32_t>(profile));
            for (Binding& input : inputs_) bindInput(input, inputs[*input.position]);
            require(context_->inferShapes(0, nullptr) == 0, "work out the outputs' shapes");
            for (Binding& output : outputs_) bindOutput(output);
            execute();
            for (Binding& output : outputs_) {
                if (output.position) fetched[*output.position] = download(output);
            }
        });
        // After a failure too: no copy may be under way when a buffer is next written or freed.
        const cudaError_t finished = cudaStreamSynchronize(stream_.get());
        rethrow(status);
        checkCuda(finished, "running the engine");
    }

private:
    // The engine may list its tensors in another order, drop an input that it does not use, or have more outputs.
    void findBindings(const Signature& signature) {
        for (std::int32_t index = 0; index < engine_->getNbIOTensors(); ++index) {
            const char* name = engine_->getIOTensorName(index);
            const bool isInput = engine_->getTensorIOMode(name) == trt::TensorIOMode::kINPUT;
            (isInput ? inputs_ : outputs_).emplace_back(*engine_, name);
        }
        for (std::size_t position = 0; position < signature.inputs.size(); ++position) {
            const InputSpec& spec = signature.inputs[position];
            Binding* input = find(inputs_, spec.name);
            if (!input) input = find(inputs_, "__" + spec.name);  // the parser's name for one that is also an output
            if (input && input->type == spec.type) input->position = position;
        }
        for (const Binding& input : inputs_) {
            if (!input.position) disagree(concat("takes ", input.name, " as ", toString(input.type)));
        }
        for (std::size_t position = 0; position < signature.fetched.size(); ++position) {
            Binding* output = find(outputs_, signature.fetched[position]);
            if (!output) disagree("has no output " + signature.fetched[position]);
            output->position = position;
        }
        for (Binding& output : outputs_) {
            if (const char* input = aliasedInput(engine_.get(), output.name)) output.updates = find(inputs_, input);
        }
    }

    static Binding* find(std::deque<Binding>& bindings, const std::string& name) {
        const auto found =
            std::find_if(bindings.begin(), bindings.end(), [&](auto& each) { return name == each.name; });
        return found == bindings.end() ? nullptr : &*found;
    }

    [[noreturn]] static void disagree(const std::string& fact) {
        fail(ERROR_EXECUTION_FAILED, concat("the engine ", fact, ", and its manifest says otherwise"),
             "compile it again");
    }

    void selectProfile(std::int32_t profile) {
        if (context_->getOptimizationProfile() == profile) return;
        require(context_->setOptimizationProfileAsync(profile, stream_.get()), "select profile ", profile);
    }

    void bindInput(Binding& input, const TensorView& tensor) {
        trt::Dims dims{};
        require(tensor.shape.rank() <= std::size_t{trt::Dims::MAX_DIMS}, "take so many axes for ", input.name);
        dims.nbDims = static_cast<std::int32_t>(tensor.shape.rank());
        std::copy(tensor.shape.dims().begin(), tensor.shape.dims().end(), dims.d);
        require(context_->setInputShape(input.name, dims), "set the shape of ", input.name);

        const std::size_t bytes = tensor.byteSize();
        input.host.reserve(bytes);
        if (bytes) std::memcpy(input.host.get(), tensor.bytes, bytes);
        require(context_->setTensorAddress(input.name, input.bound().reserve(bytes)), "bind ", input.name);
        if (!input.onHost) copy(input.device.get(), input.host.get(), bytes, cudaMemcpyHostToDevice);
    }

    void bindOutput(Binding& output) {
        output.allocation = {};
        output.shape = shapeOf(context_->getTensorShape(output.name));
        if (!output.shape) require(context_->setOutputAllocator(output.name, &output), "allocate ", output.name);
        const std::size_t bytes = output.shape ? TensorView{output.type, *output.shape}.byteSize() : 0;
        require(context_->setTensorAddress(output.name, output.bound().reserve(bytes)), "bind ", output.name);
    }

    void execute() {
        const bool started = context_->enqueueV3(stream_.get());
        for (const Binding& output : outputs_) rethrow(output.allocation);
        require(started, "run the engine");
    }

    TensorView download(Binding& output) {
        require(output.shape.has_value(), "report the shape of ", output.name);
        TensorView view{output.type, *output.shape};
        require(view.byteSize() <= output.bound().capacity(), "fit ", output.name, " in the memory that it asked for");
        view.bytes = output.host.reserve(view.byteSize());
        if (!output.onHost) copy(output.host.get(), output.device.get(), view.byteSize(), cudaMemcpyDeviceToHost);
        return view;
    }

    void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind direction) {
        if (bytes) checkCuda(cudaMemcpyAsync(target, source, bytes, direction, stream_.get()), "cudaMemcpyAsync");
    }

    // Destroyed from the bottom up: the context before the allocators that it points to, and before its engine.
    int gpu_;
    Stream stream_ = makeStream();
    std::unique_ptr<trt::IRuntime> runtime_;
    std::unique_ptr<trt::ICudaEngine> engine_;
    std::deque<Binding> inputs_;
    std::deque<Binding> outputs_;
    std::unique_ptr<trt::IExecutionContext> context_;
};

}  // namespace

std::unique_ptr<Backend> loadTensorRt(const Manifest& manifest, const Options& options, const Unpack& unpack) {
    const std::string found =
        concat(getInferLibMajorVersion(), ".", getInferLibMinorVersion(), ".", getInferLibPatchVersion());
    requireCanRun(manifest.builtBy, found, options.gpu);
    const DeviceScope scope(options.gpu);
    return std::make_unique<TensorRt>(manifest.signature, options.gpu, readFile(unpack()));
}

}  // namespace enginesmith
