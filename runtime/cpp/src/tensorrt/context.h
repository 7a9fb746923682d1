// A GPU's primary context, which is the one that the CUDA runtime and TensorRT use.
//
// It is made current through the driver. cudaSetDevice could not be undone without creating a context, of some
// hundreds of megabytes, on the GPU that the thread had before, which for most threads is GPU 0.
#pragma once

namespace enginesmith {

class Context {
public:
    explicit Context(int gpu);
    ~Context();
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;

    // Makes the GPU current for a scope, then gives the thread back what it had.
    class Scope {
    public:
        explicit Scope(const Context& context);
        ~Scope();
        Scope(const Scope&) = delete;
        Scope& operator=(const Scope&) = delete;
    };

private:
    int device_ = 0;
    void* handle_ = nullptr;
};

}  // namespace enginesmith
