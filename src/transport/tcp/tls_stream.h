#pragma once

#include <openssl/bio.h>

#include <exception>
#include <memory>
#include <string>

#include "base/fair_mutex.h"
#include "transport/key.h"
#include "transport/tcp/socket_stream.h"

namespace gradwire {

enum class Side : bool { kDialer, kAcceptor };

/// An OpenSSL context for TLS 1.3 with a pre-shared key and no certificates.
class TlsContext {
 public:
  /// RFC 8446, section 5.5, allows AES-GCM 2^24.5 records under one key. OpenSSL does not count.
  static constexpr uint64_t kRecordsPerKey = uint64_t{1} << 23;

  explicit TlsContext(const Key& key, uint64_t records_per_key = kRecordsPerKey);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;

  SSL_CTX* get() const { return context_.get(); }
  const std::string& secret() const { return secret_; }
  uint64_t records_per_key() const { return records_per_key_; }

 private:
  const std::string secret_;
  const uint64_t records_per_key_;
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context_;
};

/// A Stream that encrypts a SocketStream. Every link starts as one, to prove the key.
class TlsStream final : public Stream {
 public:
  /// `context` must outlive the handshake.
  TlsStream(const TlsContext& context, std::unique_ptr<SocketStream> socket, Side side);

  /// Advances the handshake. True once both ends have proved the key; throws if one cannot.
  bool handshake();

  /// Goes on in the clear, with no byte lost. Both ends must have read all that the other sent.
  std::unique_ptr<SocketStream> into_plain() { return std::move(socket_); }

  size_t read(std::span<char> into) override;
  size_t write(std::string_view first, std::string_view second) override;
  bool flush() override;
  std::string_view kind() const override { return "tls"; }
  int socket() const override { return socket_->socket(); }

 private:
  static const BIO_METHOD* bio_method();
  void encrypt(std::string_view bytes) REQUIRES(mutex_);
  bool send_ciphertext() REQUIRES(mutex_);
  void check_would_block() REQUIRES(mutex_);

  const uint64_t records_per_key_;
  std::unique_ptr<SocketStream> socket_;

  FairMutex mutex_;  // OpenSSL cannot read and write at once
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_ GUARDED_BY(mutex_);
  std::string ciphertext_ GUARDED_BY(mutex_);
  size_t ciphertext_sent_ GUARDED_BY(mutex_) = 0;
  uint64_t records_under_key_ GUARDED_BY(mutex_) = 0;
  /// OpenSSL has asked the socket for bytes, and got none.
  bool starved_ GUARDED_BY(mutex_) = false;
  std::exception_ptr socket_error_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
