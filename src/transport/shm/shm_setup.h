#pragma once

#include <memory>
#include <optional>

#include "transport/shm/doorbell.h"
#include "transport/shm/ring.h"
#include "transport/stream/stream.h"

namespace gradwire {

/// The last step of a handshake on a Unix socket: the two ends exchange rings and doorbells.
/// For one thread. Its methods throw IoError.
///
/// The dialer sends first, and confirms with one last byte. So running out of memory or descriptors
/// fails the attempt for both ends, and the dialer can still turn to TCP.
class ShmSetup {
 public:
  /// `doorbell` is this worker's.
  ShmSetup(const Doorbell& doorbell, int socket, bool dialer);

  /// True once the exchange is over. Else call it again when the socket is readable.
  bool advance();

  std::shared_ptr<Stream> into_stream(Descriptor socket, PeerId self);

 private:
  void send_memory() const;
  bool receive_memory();

  const Doorbell& doorbell_;
  const int socket_;
  const bool dialer_;
  const Descriptor outgoing_memory_ = Ring::create_memory();
  std::optional<Ring> outgoing_;
  std::optional<Ring> incoming_;
  std::optional<Doorbell> peer_doorbell_;
};

}  // namespace gradwire
