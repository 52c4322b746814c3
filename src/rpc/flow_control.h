#pragma once

#include <array>
#include <map>
#include <unordered_map>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "rpc/message_codec.h"

namespace gradwire {

/// Credit-based flow control for requests, which keeps a fast caller from filling a slow worker's
/// memory. Credit returns when a handler starts: at its end, nested calls could deadlock. Small and
/// large requests have separate credit, so that small ones do not wait behind large ones. So has
/// each depth of nesting, since the callee's pool may start no outer call until an inner one ends.
/// Thread-safe.
class FlowControl {
 public:
  FlowControl(const Environment& env, Peers& peers, const MessageCodec& codec);

  /// Sends `request`, or keeps a copy to send later. Withdraws it and throws if there is no memory,
  /// or too much is waiting already. `call` numbers grow.
  void send(PeerId to, uint64_t call, const OutgoingMessage& request);

  /// Withdraws a request if it is still held back.
  bool drop(PeerId to, uint64_t call);

  /// The handler of a request of `size` bytes has started here.
  void started(PeerId from, size_t size, uint32_t depth);

  size_t held_back();
  bool is_held_back(PeerId to, uint64_t call);

 private:
  /// Calls that are nested deeper share the credit of this depth.
  static constexpr uint32_t kDepths = 8;
  static constexpr size_t kLanes = size_t{2} * kDepths;
  static size_t lane_of(size_t size, uint32_t depth);

  struct Held {
    Frame frame;
    size_t payload_offset;
  };
  struct Window {
    size_t used = 0;
    size_t owed = 0;
    std::map<uint64_t, Held> held;
    bool draining = false;
  };
  struct Account {
    std::array<Window, kLanes> windows;
    size_t held_bytes = 0;
  };

  void credit(PeerId from, size_t lane, size_t amount);
  /// True if the caller must call `post_drain`, once it has released the mutex.
  bool claim_drain(PeerId to, size_t lane) REQUIRES(mutex_);
  void post_drain(PeerId to, size_t lane);
  void drain(PeerId to, size_t lane);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;

  Mutex mutex_;
  std::unordered_map<PeerId, Account> accounts_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
