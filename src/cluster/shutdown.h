#pragma once

#include <map>
#include <set>
#include <string>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"

namespace gradwire {

/// The termination detection protocol that ends a fixed group gracefully.
///
/// The lowest live rank probes everyone in rounds. A worker answers once it has begun to shut down
/// and is idle, with its WorkTracker epoch. A call keeps its caller busy until the reply is in, so
/// two equal rounds in a row mean that no work is left anywhere, in a queue or on a link.
class Shutdown {
 public:
  Shutdown(Peers& peers, WorkTracker& work_tracker);

  /// Set when this worker may stop. Call it once.
  Event& begin();

  /// A worker that the shutdown still waits for, as far as this worker knows.
  PeerId awaited();

 private:
  /// Runs `change` under the lock, then does whatever has become possible.
  template <class Change>
  void update(const Change& change);
  void answer_probes(Peers::Deferred& deferred) REQUIRES(mutex_);
  bool coordinate(Peers::Deferred& deferred) REQUIRES(mutex_);

  Peers& peers_;
  WorkTracker& work_tracker_;
  Event finished_;

  Mutex mutex_;
  bool begun_ GUARDED_BY(mutex_) = false;
  PeerId coordinator_ GUARDED_BY(mutex_) = 0;
  std::set<PeerId> probed_by_ GUARDED_BY(mutex_);
  // As the coordinator:
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::set<PeerId> unreported_ GUARDED_BY(mutex_);
  std::map<PeerId, uint64_t> epochs_ GUARDED_BY(mutex_);
  std::map<PeerId, uint64_t> previous_epochs_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
