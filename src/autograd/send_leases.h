#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "cluster/peers.h"

namespace gradwire {

class ContextState;

/// The table of this worker's Sends in implicit contexts, and the source of its leases on other
/// workers' Sends. Thread-safe.
///
/// The Sends of one message have one ContextState, which lives until the receiver drops its lease
/// or is lost. The lease belongs to the message, and then to its Recvs. A Send holds only older
/// Recvs, so there is no cycle, and a graph lives as long as a tensor that leads to it.
class SendLeases {
 public:
  SendLeases(const Environment& env, Peers& peers);

  /// Keeps the Sends of a message for `receiver`. Their ids follow `message`, and precede the id of
  /// the next message.
  void grant(GlobalId message, GlobalId context, PeerId receiver,
             std::shared_ptr<ContextState> state);
  /// Frees those Sends on a pool thread.
  void revoke(GlobalId message, PeerId receiver);

  /// The lease of a message that has arrived. Any thread may drop it, under any lock.
  std::shared_ptr<void> accept(GlobalId message);

  /// The only state that may have the Send `send`, or null.
  std::shared_ptr<ContextState> state_of(GlobalId send);
  /// Each state, with its context.
  std::vector<std::pair<GlobalId, std::shared_ptr<ContextState>>> all();
  size_t size();

 private:
  struct Entry {
    GlobalId context;
    PeerId receiver;
    std::shared_ptr<ContextState> state;
  };

  void queue_release(GlobalId message);
  void send_releases();
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;

  Mutex mutex_;
  std::map<GlobalId, Entry> granted_ GUARDED_BY(mutex_);
  /// By sender. A timer is set whenever this is not empty.
  std::unordered_map<PeerId, std::vector<GlobalId>> releases_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
