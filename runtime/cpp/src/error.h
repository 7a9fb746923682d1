// Inside the library a failure is thrown; `guarded` turns it into a Status at the edge.
#pragma once

#include <exception>
#include <new>
#include <sstream>
#include <string>
#include <utility>

#include "enginesmith/status.h"

namespace enginesmith {

struct Failure {
    Status status;
};

[[noreturn]] inline void fail(StatusCode code, std::string message, std::string hint) {
    throw Failure{Status(code, std::move(message), std::move(hint))};
}

inline void rethrow(const Status& status) {
    if (!status.ok()) throw Failure{status};
}

template <typename Action>
Status guarded(Action&& action) {
    try {
        action();
        return {};
    } catch (const Failure& failure) {
        return failure.status;
    } catch (const std::bad_alloc&) {
        return {ERROR_EXECUTION_FAILED, "out of host memory", "free some memory, or pass smaller inputs"};
    } catch (const std::exception& error) {
        return {ERROR_EXECUTION_FAILED, error.what(), ""};
    }
}

template <typename... Parts>
std::string concat(const Parts&... parts) {
    std::ostringstream stream;
    stream.imbue(std::locale::classic());
    (stream << ... << parts);
    return stream.str();
}

template <typename Items, typename Describe>
std::string join(const Items& items, const char* separator, Describe describe) {
    std::string text;
    const char* before = "";
    for (const auto& item : items) {
        text += concat(std::exchange(before, separator), describe(item));
    }
    return text;
}

template <typename Items>
std::string join(const Items& items, const char* separator) {
    return join(items, separator, [](const auto& item) { return item; });
}

}  // namespace enginesmith
