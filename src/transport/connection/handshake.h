#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "os/event_loop.h"
#include "transport/shm/shm_setup.h"
#include "transport/tcp/tls_stream.h"

namespace gradwire {

enum class Medium : bool { kTcp, kLocal };

/// The first message of each end of a link, sent once both have proved the key.
struct Hello {
  PeerId sender = 0;
  /// The token in the acceptor's address, so that a port's next user is not taken for its last.
  std::string token;
  Medium medium = Medium::kTcp;
  bool encrypt = true;
  std::string greeting;

  enum class Purpose : uint8_t {
    kOpen,
    /// A new connection for a link whose last one broke. Only a link's dialer makes it.
    kResume,
    /// From the link's acceptor, to learn whether the dialer lives, and to tell it of a break.
    kProbe,
    /// From either end of a link, for an extra connection that carries its large blobs.
    kStripe,
  };
  Purpose purpose = Purpose::kOpen;
  /// Random. The link's dialer chooses it.
  std::string link = {};
  /// Counts the connections that the link's dialer has begun. A probe names the broken one, and
  /// a stripe itself.
  uint64_t connection = 0;
  /// The sender's own.
  std::string address = {};
  /// From an acceptor that does not have the link any more, why.
  std::string refusal = {};

  std::string encode() const;
  static Hello decode(std::string_view bytes);
};

/// The state machine that turns a fresh socket into a Stream to a peer that holds the key. For the
/// I/O thread only. Destroying it abandons the attempt.
class Handshake {
 public:
  struct Callbacks {
    std::function<void(const Hello& theirs, std::shared_ptr<Stream>)> succeeded;
    std::function<void(const std::string& reason)> failed;
    /// For an acceptor: gives Hello::refusal.
    std::function<std::string(const Hello& theirs)> refusal = nullptr;
  };

  /// Exactly one callback runs, later, and may destroy the handshake.
  /// `doorbell` is this worker's, and needed only for Medium::kLocal.
  Handshake(EventLoop& loop, const TlsContext& tls, const Doorbell* doorbell, Descriptor socket,
            Side side, Hello ours, Callbacks callbacks);

  bool is_connected() const { return step_ != Step::kConnect; }

 private:
  enum class Step : uint8_t { kConnect, kProveKey, kHello, kFlush, kShareMemory };

  void resume();
  bool advance();
  void send_hello();
  bool receive_hello();

  const Doorbell* const doorbell_;
  const int socket_;
  const Side side_;
  Hello ours_;
  Callbacks callbacks_;

  Step step_ = Step::kConnect;
  std::unique_ptr<TlsStream> tls_;
  std::string received_;
  Hello theirs_;
  std::optional<ShmSetup> shm_setup_;
  std::shared_ptr<Stream> result_;
  std::optional<EventLoop::Watch> watch_;  // last, so that it dies before the socket
};

}  // namespace gradwire
