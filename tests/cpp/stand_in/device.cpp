// A strict stand-in for CUDA and TensorRT 10.3.0, with GPU 0 at sm_75 and GPU 1 at sm_87.
//
// Its one engine takes `points` (float [N, 4], with the profiles 0..8 and 9..64) and the shape input `repeats`
// (int64 [1]). It gives `tiled` (points, repeated), `positive` (their positive elements) and `profile` (int32).
// Work on a stream happens only when the stream is synchronised. Misuse aborts. The call named by the environment
// variable STAND_IN_FAILS fails as the real one does.
#include <NvInferPlugin.h>
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

struct StandInStream {
    int gpu;
    std::vector<std::function<void()>> queue;

    void drain() {
        for (const auto& work : queue) work();
        queue.clear();
    }
};

namespace {

constexpr int HOST = -1;
const std::vector<std::string> TENSORS{"repeats", "profile", "points", "positive", "tiled"};

std::map<const void*, int> places;  // the GPU of each allocation, or HOST
int currentGpu = 0;
int liveEngines = 0;
int liveContexts = 0;
bool hasPlugins = false;
nvinfer1::ILogger* logger = nullptr;

void insist(bool condition, const char* rule) {
    if (condition) return;
    std::fprintf(stderr, "stand-in: %s\n", rule);
    std::abort();
}

bool isAt(const void* memory, int place) { return places.count(memory) && places[memory] == place; }

bool fails(const std::string& call) {
    const char* chosen = std::getenv("STAND_IN_FAILS");
    return chosen && call == chosen;
}

bool refuses(const std::string& call, bool isWrong = false) {
    if (!fails(call) && !isWrong) return false;
    logger->log(nvinfer1::ILogger::Severity::kERROR, (call + " was refused").c_str());
    return true;
}

cudaError_t outcome(const char* call) { return fails(call) ? cudaErrorInvalidValue : cudaSuccess; }

cudaError_t allocate(const char* call, void** memory, std::size_t bytes, int place) {
    *memory = nullptr;
    if (!bytes) return cudaSuccess;
    if (fails(call) || posix_memalign(memory, 256, bytes)) return cudaErrorMemoryAllocation;
    std::memset(*memory, 0xff, bytes);
    places[*memory] = place;
    return cudaSuccess;
}

cudaError_t release(void* memory, bool onHost) {
    insist(places.count(memory) && isAt(memory, HOST) == onHost, "memory is freed by its allocator's own call");
    places.erase(memory);
    std::free(memory);
    return cudaSuccess;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "refused";
}
cudaError_t cudaMalloc(void** memory, std::size_t bytes) { return allocate(__func__, memory, bytes, currentGpu); }
cudaError_t cudaMallocHost(void** memory, std::size_t bytes) { return allocate(__func__, memory, bytes, HOST); }
cudaError_t cudaFree(void* memory) { return release(memory, false); }
cudaError_t cudaFreeHost(void* memory) { return release(memory, true); }

cudaError_t cudaGetDeviceCount(int* count) {
    *count = 2;
    return outcome(__func__);
}

cudaError_t cudaGetDevice(int* gpu) {
    *gpu = currentGpu;
    return outcome(__func__);
}

cudaError_t cudaSetDevice(int gpu) {
    if (!fails(__func__)) currentGpu = gpu;
    return outcome(__func__);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int gpu) {
    const int sm = gpu == 0 ? 75 : 87;
    *value = which == cudaDevAttrComputeCapabilityMajor ? sm / 10 : sm % 10;
    return outcome(__func__);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    if (!fails(__func__)) *stream = new StandInStream{currentGpu, {}};
    return outcome(__func__);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    insist(stream->queue.empty(), "a stream is synchronised before it is destroyed");
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    stream->drain();
    return outcome(__func__);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const bool isUpload = kind == cudaMemcpyHostToDevice;
    insist(isAt(isUpload ? source : target, HOST) && isAt(isUpload ? target : source, stream->gpu),
           "a copy goes between pinned memory and the stream's GPU");
    if (!fails(__func__)) stream->queue.push_back([=] { std::memcpy(target, source, bytes); });
    return outcome(__func__);
}

int getInferLibMajorVersion() { return 10; }
int getInferLibMinorVersion() { return 3; }
int getInferLibPatchVersion() { return 0; }

bool initLibNvInferPlugins(void*, const char*) { return hasPlugins = !refuses(__func__); }

namespace nvinfer1 {

IRuntime* createInferRuntime(ILogger& given) {
    logger = logger ? logger : &given;
    return refuses(__func__) ? nullptr : new IRuntime;
}

IRuntime::~IRuntime() { insist(liveEngines == 0, "a runtime outlives its engines"); }

ICudaEngine* IRuntime::deserializeCudaEngine(const void* plan, std::size_t size) {
    if (refuses(__func__, std::string(static_cast<const char*>(plan), size) != "stand-in plan")) return nullptr;
    insist(currentGpu == 1, "the plan is for sm_87");
    insist(hasPlugins, "the plan uses a plug-in that comes with TensorRT");
    ++liveEngines;
    return new ICudaEngine;
}

ICudaEngine::~ICudaEngine() {
    insist(liveContexts == 0, "an engine outlives its contexts");
    --liveEngines;
}

std::int32_t ICudaEngine::getNbIOTensors() const { return static_cast<std::int32_t>(TENSORS.size()); }
const char* ICudaEngine::getIOTensorName(std::int32_t index) const { return TENSORS.at(index).c_str(); }

TensorIOMode ICudaEngine::getTensorIOMode(const char* name) const {
    return std::string(name) == "points" || std::string(name) == "repeats" ? TensorIOMode::kINPUT
                                                                           : TensorIOMode::kOUTPUT;
}

TensorLocation ICudaEngine::getTensorLocation(const char* name) const {
    return std::string(name) == "repeats" ? TensorLocation::kHOST : TensorLocation::kDEVICE;
}

DataType ICudaEngine::getTensorDataType(const char* name) const {
    if (std::string(name) == "repeats") return DataType::kINT64;
    return std::string(name) == "profile" ? DataType::kINT32 : DataType::kFLOAT;
}

IExecutionContext* ICudaEngine::createExecutionContext() {
    if (refuses(__func__)) return nullptr;
    ++liveContexts;
    return new IExecutionContext;
}

IExecutionContext::~IExecutionContext() { --liveContexts; }

bool IExecutionContext::setOptimizationProfileAsync(std::int32_t profile, cudaStream_t stream) {
    if (refuses(__func__, !stream || profile < 0 || profile > 1)) return false;
    profile_ = profile;
    rows_ = repeats_ = -1;
    addresses_.clear();
    return true;
}

bool IExecutionContext::setInputShape(const char* name, const Dims& dims) {
    repeats_ = -1;
    if (std::string(name) == "repeats") return !refuses(__func__, dims.nbDims != 1 || dims.d[0] != 1);
    const bool fits = dims.nbDims == 2 && dims.d[1] == 4 && dims.d[0] <= 64 && (dims.d[0] > 8) == (profile_ == 1);
    if (refuses(__func__, std::string(name) != "points" || !fits)) return false;
    rows_ = dims.d[0];
    return true;
}

bool IExecutionContext::setTensorAddress(const char* name, void* address) {
    insist(isAt(address, std::string(name) == "repeats" ? HOST : currentGpu), "an address is in its tensor's place");
    if (refuses(__func__, !std::count(TENSORS.begin(), TENSORS.end(), name))) return false;
    addresses_[name] = address;
    return true;
}

bool IExecutionContext::setOutputAllocator(const char* name, IOutputAllocator* allocator) {
    if (refuses(__func__, std::string(name) != "positive")) return false;
    allocator_ = allocator;
    return true;
}

std::int32_t IExecutionContext::inferShapes(std::int32_t, const char**) {
    if (refuses(__func__)) return -1;
    if (rows_ < 0 || !addresses_.count("repeats")) return 1;
    repeats_ = *static_cast<std::int64_t*>(addresses_["repeats"]);
    return 0;
}

Dims IExecutionContext::getTensorShape(const char* name) const {
    insist(repeats_ >= 0, "shapes are inferred before they are read");
    if (std::string(name) == "tiled") return {2, {rows_ * repeats_, 4}};
    return std::string(name) == "positive" ? Dims{1, {-1}} : Dims{0, {}};
}

bool IExecutionContext::enqueueV3(cudaStream_t stream) {
    insist(stream && stream->gpu == currentGpu, "an engine runs on a stream of the current GPU");
    if (refuses(__func__, repeats_ < 0 || addresses_.size() != TENSORS.size() || !allocator_)) return false;
    stream->drain();  // a data-dependent size makes TensorRT wait for the inputs
    const float* first = static_cast<float*>(addresses_["points"]);
    const std::vector<float> points(first, first + 4 * rows_);
    // Like TensorRT, it asks for the most that the output could need, and never for nothing.
    const std::size_t room = std::max<std::size_t>(points.size() * sizeof(float), 1);
    auto* positive =
        static_cast<float*>(allocator_->reallocateOutputAsync("positive", addresses_["positive"], room, 256, stream));
    if (refuses(__func__, !positive)) return false;
    const auto isPositive = [](float value) { return value > 0; };
    if (!fails("notifyShape")) {
        allocator_->notifyShape("positive", {1, {std::count_if(points.begin(), points.end(), isPositive)}});
    }
    stream->queue.push_back([=] {
        std::copy_if(points.begin(), points.end(), positive, isPositive);
        auto* tiled = static_cast<float*>(addresses_["tiled"]);
        for (std::int64_t count = 0; count < repeats_; ++count) tiled = std::copy(points.begin(), points.end(), tiled);
        *static_cast<std::int32_t*>(addresses_["profile"]) = profile_;
    });
    return true;
}

}  // namespace nvinfer1
