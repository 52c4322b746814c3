#pragma once

#include <array>
#include <functional>

#include "protocol/message_type.h"
#include "transport/link.h"

namespace gradwire {

/// The table of message handlers: passes each incoming frame to the one for its MessageType.
/// Set the handlers before the first frame; `dispatch` is thread-safe from then on.
class Router {
 public:
  /// `in` stands after the type and points into `frame`. The rules of Network::Listener apply.
  using Handler = std::function<void(PeerId from, Reader& in, Frame& frame)>;

  void handle(MessageType type, Handler handler) {
    handlers_[static_cast<size_t>(type)] = std::move(handler);
  }

  /// Throws ProtocolError if no handler takes the frame's type, and what the handler throws.
  void dispatch(PeerId from, Frame& frame) const {
    Reader in(frame.head);
    const Handler& handler = handlers_[static_cast<size_t>(in.get_enum(kLastMessageType))];
    if (!handler) throw ProtocolError("a kind that this worker does not serve");
    handler(from, in, frame);
  }

 private:
  std::array<Handler, static_cast<size_t>(kLastMessageType) + 1> handlers_;
};

}  // namespace gradwire
