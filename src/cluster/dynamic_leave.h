#pragma once

#include <functional>
#include <set>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"

namespace gradwire {

/// The protocol for leaving a dynamic group gracefully. The worker finishes its own work, asks the
/// others to make no more calls to it, and serves those that they have made.
class DynamicLeave {
 public:
  DynamicLeave(const Environment& env, Peers& peers, WorkTracker& work_tracker,
               std::function<bool(PeerId)> has_calls_to);

  /// Set when this worker may stop. Call it once.
  Event& begin();

  /// A worker that the leave still waits for.
  PeerId awaited();

 private:
  void advance();
  void answered(PeerId member);
  void answer_when_done_with(PeerId leaver);

  const Environment& env_;
  Peers& peers_;
  WorkTracker& work_tracker_;
  const std::function<bool(PeerId)> has_calls_to_;
  Event finished_;

  Mutex mutex_;
  bool announced_ GUARDED_BY(mutex_) = false;
  bool begun_ GUARDED_BY(mutex_) = false;
  std::set<PeerId> awaited_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
