// The result of every call that can fail. No exception leaves the library.
#pragma once

#include <iosfwd>
#include <string>
#include <utility>

namespace enginesmith {

// One code for each error that the Python runtime raises. The numbers are stable.
enum StatusCode : int {
    OK = 0,
    ERROR_INVALID_INPUT = 1,        // a missing or damaged bundle, an unknown name, calls out of order
    ERROR_INVALID_SHAPE = 2,        // a rank, type or size that the engine does not accept
    ERROR_INVALID_VALUE = 3,        // a valid shape with values the engine cannot take
    ERROR_NEWER_FORMAT = 4,         // the bundle was written by a newer release
    ERROR_MISSING_BACKEND = 5,      // this build of the library lacks the bundle's backend
    ERROR_INCOMPATIBLE_ENGINE = 6,  // built for another TensorRT version, GPU or platform
    ERROR_EXECUTION_FAILED = 7,     // the backend failed while loading or running
    ERROR_CAPACITY_EXCEEDED = 8,    // a sparse layer produced more voxels than it has rows for
};

// The code as it is spelled above.
const char* toString(StatusCode code);

class [[nodiscard]] Status {
public:
    Status() = default;
    Status(StatusCode code, std::string message, std::string hint)
        : code_(code), message_(std::move(message)), hint_(std::move(hint)) {}

    bool ok() const { return code_ == OK; }
    StatusCode code() const { return code_; }
    // The cause.
    const std::string& message() const { return message_; }
    // The remedy.
    const std::string& hint() const { return hint_; }

    bool operator==(StatusCode code) const { return code_ == code; }
    bool operator!=(StatusCode code) const { return code_ != code; }

private:
    StatusCode code_ = OK;
    std::string message_;
    std::string hint_;
};

std::ostream& operator<<(std::ostream& stream, const Status& status);

}  // namespace enginesmith
