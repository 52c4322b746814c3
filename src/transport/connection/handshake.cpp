#include "transport/connection/handshake.h"

#include <array>

#include "base/text.h"
#include "os/socket.h"
#include "transport/link.h"
#include "transport/shm/shm_stream.h"

namespace gradwire {
namespace {

constexpr size_t kMaxHelloBytes = 4096;

}  // namespace

std::string Hello::encode() const {
  Writer out;
  out.put(kProtocolVersion).put(sender).put(token).put(medium == Medium::kLocal).put(encrypt);
  return out.put(greeting).take();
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
      const bool flushed = !tls_ || tls_->flush();
      if (flushed && step_ != Step::kFlush) {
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
/// next. The dialer's last step sends and the acceptor's receives one byte, so that running out of
/// memory or descriptors fails the attempt for both, and the dialer can still turn to TCP.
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
    if (!dialer) send_hello();
    step_ = Step::kFlush;
  }
  if (step_ == Step::kFlush) {
    if (!tls_->flush()) return false;
    if (!local) {
      result_ = ours_.encrypt || theirs_.encrypt ? std::shared_ptr<Stream>(std::move(tls_))
                                                 : tls_->into_plain();
      return true;
    }
    outgoing_ring_ = Ring::create_memory();
    if (dialer) send_memory();
    step_ = Step::kShareMemory;
  }
  if (step_ == Step::kShareMemory) {
    if (!receive_memory()) return false;
    if (!dialer) send_memory();
    step_ = Step::kConfirm;
  }
  std::array<char, 1> byte{};
  if (!dialer) return receive_descriptors(socket_, byte).has_value();
  if (!send_descriptors(socket_, {byte.data(), byte.size()}, {}))
    throw IoError("it is not reading");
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
  if (theirs_.token != ours_.token || theirs_.medium != ours_.medium) {
    throw IoError("another worker listens there");
  }
  return true;
}

void Handshake::send_memory() {
  const std::array descriptors{outgoing_ring_.get(), doorbell_->memory(), doorbell_->signal()};
  if (!send_descriptors(socket_, "m", descriptors)) throw IoError("it is not reading");
}

bool Handshake::receive_memory() {
  std::array<char, 1> byte{};
  auto received = receive_descriptors(socket_, byte);
  if (!received) return false;
  if (received->size() != 3) throw IoError("this process ran out of file descriptors");
  Ring outgoing(outgoing_ring_);
  Ring incoming((*received)[0]);
  Doorbell peer_doorbell((*received)[1], std::move((*received)[2]));
  received.reset();
  result_ = std::make_shared<ShmStream>(std::exchange(tls_, nullptr)->into_plain()->release(),
                                        std::move(outgoing), std::move(incoming),
                                        std::move(peer_doorbell), ours_.sender);
  return true;
}

}  // namespace gradwire
