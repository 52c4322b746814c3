#pragma once

#include <string>

/// What `gradwire doctor` reports about the cipher of TCP links.
namespace gradwire {

/// Of the OpenSSL that this process has loaded, or that is linked into gradwire.
std::string openssl_version();

/// The bytes that one core encrypts in a second. Takes 20 ms.
double measure_cipher_speed();

/// Whether this CPU has the vector AES instructions that only OpenSSL 3.1 and later use, and the
/// OpenSSL in use is older.
bool would_newer_openssl_be_faster();

}  // namespace gradwire
