#include "transport/tcp/cipher.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/ssl3.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "gradwire/error.h"

namespace gradwire {

std::string openssl_version() {
  return OpenSSL_version(OPENSSL_VERSION_STRING);
}

/// Takes the fastest of many short batches, which leaves out the time that other programs get.
double measure_cipher_speed() {
  constexpr int kRecordsPerBatch = 16;
  constexpr int kSize = SSL3_RT_MAX_PLAIN_LENGTH;
  const std::array<unsigned char, 16> zeros{};
  std::vector<unsigned char> record(kSize);
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> cipher(EVP_CIPHER_CTX_new(),
                                                                          EVP_CIPHER_CTX_free);
  const auto check = [](bool succeeded) {
    if (!succeeded) throw Error("this OpenSSL cannot encrypt with AES-128-GCM");
  };
  check(cipher &&
        EVP_EncryptInit_ex(cipher.get(), EVP_aes_128_gcm(), nullptr, zeros.data(), nullptr) == 1);
  Duration fastest = Duration::max();
  for (const TimePoint end = Clock::now() + std::chrono::milliseconds(20);;) {
    const TimePoint start = Clock::now();
    for (int count = 0, size = 0; count < kRecordsPerBatch; ++count) {
      check(EVP_EncryptInit_ex(cipher.get(), nullptr, nullptr, nullptr, zeros.data()) == 1 &&
            EVP_EncryptUpdate(cipher.get(), record.data(), &size, record.data(), kSize) == 1 &&
            EVP_EncryptFinal_ex(cipher.get(), record.data(), &size) == 1);
    }
    fastest = std::min<Duration>(fastest, Clock::now() - start);
    if (start > end) break;
  }
  return kRecordsPerBatch * kSize / std::chrono::duration<double>(fastest).count();
}

bool would_newer_openssl_be_faster() {
#if defined(__x86_64__)
  return OPENSSL_version_major() == 3 && OPENSSL_version_minor() == 0 &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("vpclmulqdq");
#else
  return false;
#endif
}

}  // namespace gradwire
