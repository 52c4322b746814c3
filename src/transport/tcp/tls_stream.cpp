#include "transport/tcp/tls_stream.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>

#include "base/limits.h"

namespace gradwire {
namespace {

constexpr std::string_view kIdentity = "gradwire";
constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
/// Two parts of up to this size in all share a record, since that costs more than copying them.
constexpr size_t kJoinedBytes = 8 * limits::kKiB;

// A copy that is linked in would read its configuration, which can load code, from a folder that
// was safe only on the machine that built it.
#ifdef GRADWIRE_STATIC_OPENSSL
constexpr uint64_t kConfiguration = OPENSSL_INIT_NO_LOAD_CONFIG;
#else
constexpr uint64_t kConfiguration = 0;
#endif

// Else OpenSSL frees its state in `exit`, under the I/O thread of a worker that still runs. Only
// its first user in a process can forbid that.
const int kKeepingOpenSsl = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT | kConfiguration, nullptr);

const unsigned char* as_unsigned(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

SSL_SESSION* make_session(SSL* ssl) {
  constexpr std::array<unsigned char, 2> kAes128GcmSha256 = {0x13, 0x01};
  const auto* context = static_cast<const TlsContext*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr &&
      SSL_SESSION_set1_master_key(session, as_unsigned(context->secret()),
                                  context->secret().size()) == 1 &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kAes128GcmSha256.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, size_t* size,
              SSL_SESSION** session) {
  *identity = as_unsigned(kIdentity);
  *size = kIdentity.size();
  *session = make_session(ssl);
  return *session != nullptr ? 1 : 0;
}

int find_key(SSL* ssl, const unsigned char* identity, size_t size, SSL_SESSION** session) {
  const bool ours = std::string_view(reinterpret_cast<const char*>(identity), size) == kIdentity;
  *session = ours ? make_session(ssl) : nullptr;
  return *session != nullptr ? 1 : 0;
}

[[noreturn]] void throw_openssl(const std::string& action) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  throw IoError(action + ": " + (reason != nullptr ? reason : "its connection closed"));
}

}  // namespace

TlsContext::TlsContext(const Key& key, uint64_t records_per_key)
    : secret_(key.sign("tls", "")),
      records_per_key_(records_per_key),
      context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  if (!context_ || SSL_CTX_set_min_proto_version(get(), TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(get(), "TLS_AES_128_GCM_SHA256") != 1) {
    throw_openssl("cannot set up TLS 1.3");
  }
  SSL_CTX_set_app_data(get(), this);
  SSL_CTX_set_psk_use_session_callback(get(), offer_key);
  SSL_CTX_set_psk_find_session_callback(get(), find_key);
  SSL_CTX_set_num_tickets(get(), 0);
  SSL_CTX_set_session_cache_mode(get(), SSL_SESS_CACHE_OFF);
}

/// OpenSSL takes from the socket's buffer only what it needs, which is what allows `into_plain`.
/// Its own read-ahead would be slower: it moves all that it has read ahead once for each record.
const BIO_METHOD* TlsStream::bio_method() {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "gradwire");
    BIO_meth_set_read_ex(method, [](BIO* bio, char* data, size_t size, size_t* done) {
      auto* self = static_cast<TlsStream*>(BIO_get_data(bio));
      self->mutex_.assume_held();
      BIO_clear_retry_flags(bio);
      *done = 0;
      try {
        *done = self->socket_->read({data, size});
      } catch (const IoError&) {
        self->socket_error_ = std::current_exception();
      }
      self->starved_ = *done == 0;
      if (self->starved_) BIO_set_retry_read(bio);
      return *done > 0 ? 1 : 0;
    });
    BIO_meth_set_write_ex(method, [](BIO* bio, const char* data, size_t size, size_t* done) {
      auto* self = static_cast<TlsStream*>(BIO_get_data(bio));
      self->mutex_.assume_held();
      self->ciphertext_.append(data, size);
      *done = size;
      return 1;
    });
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }();
  return kMethod;
}

TlsStream::TlsStream(const TlsContext& context, std::unique_ptr<SocketStream> socket, Side side)
    : records_per_key_(context.records_per_key()),
      socket_(std::move(socket)),
      ssl_(SSL_new(context.get()), SSL_free) {
  BIO* bio = ssl_ ? BIO_new(bio_method()) : nullptr;
  if (bio == nullptr) throw_openssl("cannot set up TLS 1.3");
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  (side == Side::kDialer ? SSL_set_connect_state : SSL_set_accept_state)(ssl_.get());
  // No authority is trusted, so a server that answers with a certificate is refused.
  if (side == Side::kDialer) SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
}

bool TlsStream::handshake() {
  const FairLock lock(mutex_);
  ERR_clear_error();
  starved_ = false;
  if (SSL_do_handshake(ssl_.get()) != 1) {
    check_would_block();
    return false;
  }
  if (SSL_session_reused(ssl_.get()) != 1) throw IoError("the peer did not prove the key");
  return true;
}

size_t TlsStream::read(std::span<char> into) {
  mutex_.lock_behind_others();
  const FairLock lock(mutex_, std::adopt_lock);
  size_t filled = 0;
  for (size_t size = 0; filled < into.size(); filled += size) {
    starved_ = false;
    if (SSL_read_ex(ssl_.get(), &into[filled], into.size() - filled, &size) == 1) continue;
    // An error of the socket waits for the next call, behind the bytes that came before it.
    if (filled == 0 || !starved_) check_would_block();
    break;
  }
  return filled;
}

size_t TlsStream::write(std::string_view first, std::string_view second) {
  mutex_.lock_behind_others();
  const FairLock lock(mutex_, std::adopt_lock);
  if (!send_ciphertext()) return 0;
  first = first.substr(0, kPacketBytes);
  second = second.substr(0, first.size() < kPacketBytes ? kPacketBytes : 0);
  const size_t taken = first.size() + second.size();
  if (!second.empty() && taken <= kJoinedBytes) {
    std::array<char, kJoinedBytes> joined;  // NOLINT(*-member-init): what is used is filled below
    first.copy(joined.data(), first.size());
    second.copy(&joined[first.size()], second.size());
    encrypt({joined.data(), taken});
  } else {
    encrypt(first);
    encrypt(second);
  }
  send_ciphertext();
  return taken;
}

void TlsStream::encrypt(std::string_view bytes) {
  if (bytes.empty()) return;
  const size_t records = (bytes.size() + kRecordBytes - 1) / kRecordBytes;
  records_under_key_ += records;
  if (records_under_key_ > records_per_key_) {
    // The peer's SSL_read follows by itself, and the peer counts its own records.
    if (SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) {
      throw_openssl("cannot renew the key");
    }
    records_under_key_ = records;
  }
  size_t size = 0;
  if (SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &size) != 1) {
    throw_openssl("cannot encrypt");
  }
}

bool TlsStream::flush() {
  const FairLock lock(mutex_);
  return send_ciphertext();
}

bool TlsStream::send_ciphertext() {
  if (ciphertext_.empty()) return true;
  ciphertext_sent_ += socket_->write(std::string_view(ciphertext_).substr(ciphertext_sent_), {});
  if (ciphertext_sent_ < ciphertext_.size()) return false;
  ciphertext_.clear();
  ciphertext_sent_ = 0;
  return true;
}

/// Does without SSL_get_error, which needs the thread's errors cleared before every call.
void TlsStream::check_would_block() {
  if (socket_error_) std::rethrow_exception(socket_error_);
  if (!starved_) {
    throw_openssl(SSL_is_init_finished(ssl_.get()) == 1 ? "TLS failed"
                                                        : "the peer did not prove the key");
  }
}

}  // namespace gradwire
