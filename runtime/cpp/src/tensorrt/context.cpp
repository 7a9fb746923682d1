#include "context.h"

#include <dlfcn.h>

#include "../error.h"

namespace enginesmith {
namespace {

constexpr const char* REMEDY = "enginesmith doctor shows the driver and GPU that are found here";

// The driver is opened on first use, not linked, so that a program still starts on a machine that has none.
template <typename... Arguments>
class DriverCall {
public:
    explicit DriverCall(const char* name) : name_(name) {
        static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
        function_ = reinterpret_cast<decltype(function_)>(driver ? dlsym(driver, name) : nullptr);
        if (!function_) fail(ERROR_EXECUTION_FAILED, concat("libcuda.so.1 is missing, or has no ", name), REMEDY);
    }

    int unchecked(Arguments... arguments) const { return function_(arguments...); }

    void operator()(Arguments... arguments) const {
        if (const int status = unchecked(arguments...)) {
            fail(ERROR_EXECUTION_FAILED, concat(name_, " failed with CUDA error ", status), REMEDY);
        }
    }

private:
    const char* name_;
    int (*function_)(Arguments...);
};

struct Driver {
    static const Driver& get() {
        static const Driver driver;
        return driver;
    }

    DriverCall<unsigned> init{"cuInit"};
    DriverCall<int*, int> deviceGet{"cuDeviceGet"};
    DriverCall<void**, int> retain{"cuDevicePrimaryCtxRetain"};
    DriverCall<int> release{"cuDevicePrimaryCtxRelease_v2"};
    DriverCall<void*> push{"cuCtxPushCurrent_v2"};
    DriverCall<void**> pop{"cuCtxPopCurrent_v2"};
};

}  // namespace

Context::Context(int gpu) {
    const Driver& driver = Driver::get();
    driver.init(0);
    driver.deviceGet(&device_, gpu);
    driver.retain(&handle_, device_);
}

Context::~Context() { Driver::get().release.unchecked(device_); }

Context::Scope::Scope(const Context& context) { Driver::get().push(context.handle_); }

Context::Scope::~Scope() {
    void* popped = nullptr;
    Driver::get().pop.unchecked(&popped);
}

}  // namespace enginesmith
