// SHA-256, by OpenSSL.
#pragma once

#include <openssl/evp.h>

#include <memory>
#include <string>
#include <string_view>

#include "error.h"

namespace enginesmith {

class Sha256 {
public:
    Sha256() { check(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr)); }

    void update(std::string_view bytes) { check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size())); }

    std::string hex() {
        unsigned char digest[32];
        check(EVP_DigestFinal_ex(context_.get(), digest, nullptr));
        constexpr const char* DIGITS = "0123456789abcdef";
        std::string text;
        for (unsigned char byte : digest) text += {DIGITS[byte >> 4], DIGITS[byte & 15]};
        return text;
    }

private:
    static void check(bool succeeded) {
        if (!succeeded) fail(ERROR_EXECUTION_FAILED, "OpenSSL cannot compute a SHA-256", "check its configuration");
    }

    std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace enginesmith
