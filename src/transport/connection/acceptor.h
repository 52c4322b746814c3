#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "transport/connection/handshake.h"

namespace gradwire {

/// A listening socket and its pending handshakes. It bounds them in number and time, so that
/// outsiders can neither exhaust the worker nor keep its peers out. For the I/O thread only.
class Acceptor {
 public:
  using Begin = std::function<std::unique_ptr<Handshake>(Descriptor, Handshake::Callbacks)>;
  using Accepted = std::function<void(const Hello&, std::shared_ptr<Stream>)>;

  /// Must live until the loop stops.
  Acceptor(EventLoop& loop, Descriptor listener, Begin begin, Accepted accepted);

  /// Drops the handshakes that began before `cutoff`.
  void expire(TimePoint cutoff);

 private:
  struct Pending {
    TimePoint began;
    std::unique_ptr<Handshake> handshake;
  };

  void accept();
  bool make_room();

  EventLoop& loop_;
  const Descriptor listener_;
  EventLoop::Watch watch_;
  const Begin begin_;
  const Accepted accepted_;
  std::list<Pending> pending_;  // the oldest first
};

}  // namespace gradwire
