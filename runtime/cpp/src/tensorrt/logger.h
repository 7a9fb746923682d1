// TensorRT reports a failure as false or null, and tells its logger why.
#pragma once

#include <NvInferRuntime.h>

#include <mutex>
#include <string>

#include "../error.h"

namespace enginesmith {

class Logger final : public nvinfer1::ILogger {
public:
    // TensorRT keeps the first logger that it is given for the life of the process, so this one is never destroyed.
    static Logger& shared() {
        static Logger* const logger = new Logger;
        return *logger;
    }

    void log(Severity severity, const char* message) noexcept override {
        if (severity > Severity::kERROR) return;
        const std::lock_guard<std::mutex> lock(mutex_);
        if (errors_.size() < MAX_BYTES) errors_.append(errors_.empty() ? ": " : "; ").append(message);
    }

    // The errors since the last call, as the end of a sentence.
    std::string take() {
        const std::lock_guard<std::mutex> lock(mutex_);
        return std::exchange(errors_, {});
    }

    std::string peek() {
        const std::lock_guard<std::mutex> lock(mutex_);
        return errors_;
    }

private:
    static constexpr std::size_t MAX_BYTES = 4096;
    std::mutex mutex_;
    std::string errors_;
};

template <typename... Parts>
void require(bool succeeded, const Parts&... action) {
    if (succeeded) return;
    fail(ERROR_EXECUTION_FAILED, concat("TensorRT could not ", action..., Logger::shared().take()),
         "check the GPU's free memory and the inputs' values; enginesmith doctor --self-test checks the installation");
}

}  // namespace enginesmith
