#pragma once

#include <functional>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "rref/owned_values.h"

namespace gradwire {

/// A batching sender of this worker's reference count changes to owners, and of acknowledgements of
/// transfers to senders. Batches to one peer stay in order. Thread-safe; never for this worker
/// itself.
class RefCountBatcher {
 public:
  /// `delivered` is called when a peer has taken over the references of one of our transfers.
  RefCountBatcher(const Environment& env, Peers& peers, OwnedValues& values,
                  std::function<void(PeerId, uint64_t)> delivered);

  /// Queues an added reference for the next `flush`. Returns the batch to give to the last two
  /// methods.
  uint64_t add(PeerId owner, GlobalId id);
  void flush(PeerId to);

  /// These two leave within a few milliseconds.
  void drop(PeerId owner, GlobalId id);
  void acknowledge(PeerId sender, uint64_t transfer);

  /// Keeps `token` until the owner has confirmed that batch, or is lost.
  void keep_until_confirmed(PeerId owner, uint64_t batch, std::shared_ptr<void> token);
  bool is_confirmed(PeerId owner, uint64_t batch);

 private:
  struct OwnerQueue {
    std::vector<GlobalId> added;
    std::vector<GlobalId> dropped;
    std::vector<uint64_t> acknowledged;
    bool timer_set = false;
    /// Only batches that add references are counted and answered.
    uint64_t batches_sent = 0;
    uint64_t batches_confirmed = 0;
    std::multimap<uint64_t, std::shared_ptr<void>> tokens;
  };

  void queue(PeerId to, std::vector<uint64_t> OwnerQueue::*list, uint64_t item);
  void send(PeerId to, OwnerQueue& queue) REQUIRES(mutex_);
  void on_ref_counts(PeerId from, Reader& in);
  void on_confirmed(PeerId from);

  const Environment& env_;
  Peers& peers_;
  OwnedValues& values_;
  const std::function<void(PeerId, uint64_t)> delivered_;

  Mutex mutex_;  // also held while sending, which keeps the batches in order
  std::unordered_map<PeerId, OwnerQueue> queues_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
