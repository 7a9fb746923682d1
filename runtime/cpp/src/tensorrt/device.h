// Owners of CUDA's resources. Every status is checked, except in destructors, which have nobody to tell.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>

#include "../error.h"

namespace enginesmith {

inline void checkCuda(cudaError_t error, const char* call) {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // or the caller's own next check would find it
    const bool isFull = error == cudaErrorMemoryAllocation;
    fail(ERROR_EXECUTION_FAILED, concat(call, " failed: ", cudaGetErrorString(error)),
         isFull ? "free some memory on the GPU, or prepare again with a narrower range"
                : "enginesmith doctor shows the driver and GPU that are found here");
}

// Makes a GPU current for a scope, then gives the thread back the one it had.
class DeviceScope {
public:
    explicit DeviceScope(int gpu) : gpu_(gpu) {
        checkCuda(cudaGetDevice(&before_), "cudaGetDevice");
        checkCuda(cudaSetDevice(gpu), "cudaSetDevice");
    }
    ~DeviceScope() {
        if (before_ != gpu_) cudaSetDevice(before_);
    }
    DeviceScope(const DeviceScope&) = delete;
    DeviceScope& operator=(const DeviceScope&) = delete;

private:
    int gpu_;
    int before_ = 0;
};

using Stream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, decltype(&cudaStreamDestroy)>;

inline Stream makeStream() {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    return {stream, cudaStreamDestroy};
}

// Memory that grows and is reused. CUDA aligns it to the 256 bytes that TensorRT needs.
class Buffer {
public:
    enum Place { DEVICE, PINNED_HOST };

    explicit Buffer(Place place) : place_(place), memory_(nullptr, place == DEVICE ? cudaFree : cudaFreeHost) {}

    // Never null, even for no bytes. Growing loses the contents.
    void* reserve(std::size_t bytes) {
        if (memory_ && bytes <= capacity_) return memory_.get();
        // Growing by half keeps a slow climb in size from allocating on every run.
        const std::size_t wanted = std::max({bytes, capacity_ + capacity_ / 2, std::size_t{1}});
        memory_.reset();
        capacity_ = 0;
        void* memory = nullptr;
        if (place_ == DEVICE) {
            checkCuda(cudaMalloc(&memory, wanted), "cudaMalloc");
        } else {
            checkCuda(cudaMallocHost(&memory, wanted), "cudaMallocHost");
        }
        memory_.reset(memory);
        capacity_ = wanted;
        return memory;
    }

    void* get() const { return memory_.get(); }
    std::size_t capacity() const { return capacity_; }

private:
    Place place_;
    std::unique_ptr<void, cudaError_t (*)(void*)> memory_;
    std::size_t capacity_ = 0;
};

}  // namespace enginesmith
