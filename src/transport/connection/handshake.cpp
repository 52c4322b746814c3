#include "transport/connection/handshake.h"

#include <array>

#include "base/text.h"
#include "os/socket.h"
#include "transport/link.h"

namespace gradwire {
namespace {

constexpr size_t kMaxHelloBytes = 4096;
constexpr size_t kMaxRefusal = 1024;

}  // namespace

std::string Hello::encode() const {
  Writer out;
  out.put(kProtocolVersion).put(sender).put(token).put(medium == Medium::kLocal).put(encrypt);
  return out.put(greeting).put(purpose).put(link).put(connection).put(address).put(refusal).take();
}

Hello Hello::decode(std::string_view bytes) {
  Reader in(bytes);
  if (const auto version = in.get<uint32_t>(); version != kProtocolVersion) {
    throw IoError(concat("it speaks protocol version ", version, ", not ", kProtocolVersion));
  }
  Hello hello;
  hello.sender = in.get<PeerId>();
  hello.token = in.get_text();
  hello.medium = in.get<bool>() ? Medium::kLocal : Medium::kTcp;
  hello.encrypt = in.get<bool>();
  hello.greeting = in.get_text();
  hello.purpose = in.get_enum(Purpose::kStripe);
  hello.link = in.get_text();
  hello.connection = in.get<uint64_t>();
  hello.address = in.get_text();
  hello.refusal = in.get_text();
  return hello;
}

Handshake::Handshake(EventLoop& loop, const TlsContext& tls, const Doorbell* doorbell,
                     Descriptor socket, Side side, Hello ours, Callbacks callbacks)
    : doorbell_(doorbell),
      socket_(socket.get()),
      side_(side),
      ours_(std::move(ours)),
      callbacks_(std::move(callbacks)),
      tls_(std::make_unique<TlsStream>(tls, std::make_unique<SocketStream>(std::move(socket)),
                                       side)),
      watch_(std::in_place, loop, socket_) {
  watch_->when_writable([this] { resume(); });
}

void Handshake::resume() {
  std::optional<std::string> failure;
  try {
    if (!advance()) {
      if (tls_->flush() && step_ != Step::kFlush) {
        watch_->when_readable([this] { resume(); });
      } else {
        watch_->when_writable([this] { resume(); });
      }
      return;
    }
  } catch (const std::exception& error) {
    failure = error.what();
  }
  watch_.reset();
  const Callbacks callbacks = std::move(callbacks_);
  if (failure) {
    callbacks.failed(*failure);
  } else {
    const Hello theirs = std::move(theirs_);
    callbacks.succeeded(theirs, std::move(result_));
  }
}

/// The two ends take turns, so that no read can run past its own step into the descriptors of the
/// next.
bool Handshake::advance() {
  const bool dialer = side_ == Side::kDialer;
  const bool local = ours_.medium == Medium::kLocal;
  if (step_ == Step::kConnect) {
    check_connected(socket_);
    // Descriptors travel outside TLS, so another user must not be able to relay the handshake.
    if (local && !is_same_user(socket_)) throw IoError("another user runs it");
    if (!local) tune_tcp(socket_);
    step_ = Step::kProveKey;
  }
  if (step_ == Step::kProveKey) {
    if (!tls_->handshake()) return false;
    if (dialer) send_hello();
    step_ = Step::kHello;
  }
  if (step_ == Step::kHello) {
    if (!receive_hello()) return false;
    if (!dialer) {
      ours_.refusal = callbacks_.refusal ? callbacks_.refusal(theirs_).substr(0, kMaxRefusal) : "";
      send_hello();  // also to a dialer that wants another worker, which then stops trying
    }
    if (theirs_.token != ours_.token || theirs_.medium != ours_.medium) {
      throw IoError("another worker listens there");
    }
    step_ = Step::kFlush;
  }
  if (step_ == Step::kFlush) {
    if (!tls_->flush()) return false;
    if (!local) {
      result_ = ours_.encrypt || theirs_.encrypt ? std::shared_ptr<Stream>(std::move(tls_))
                                                 : tls_->into_plain();
      return true;
    }
    shm_setup_.emplace(*doorbell_, socket_, dialer);
    step_ = Step::kShareMemory;
  }
  if (!shm_setup_->advance()) return false;
  result_ = shm_setup_->into_stream(tls_->into_plain()->release(), ours_.sender);
  return true;
}

void Handshake::send_hello() {
  const std::string bytes = Writer().put(ours_.encode()).take();
  if (tls_->write(bytes, {}) != bytes.size()) throw IoError("it is not reading");
}

bool Handshake::receive_hello() {
  for (;;) {
    size_t wanted = sizeof(uint32_t);
    if (received_.size() >= wanted) wanted += Reader(received_).get<uint32_t>();
    if (wanted > kMaxHelloBytes) throw ProtocolError("its hello is too long");
    if (received_.size() == wanted) break;
    std::array<char, kMaxHelloBytes> bytes{};
    const size_t size = tls_->read({bytes.data(), wanted - received_.size()});
    if (size == 0) return false;
    received_.append(bytes.data(), size);
  }
  theirs_ = Hello::decode(Reader(received_).get_text());
  return true;
}

}  // namespace gradwire
