#pragma once

#include <set>
#include <vector>

#include "base/mutex.h"
#include "base/promise.h"
#include "cluster/peers.h"

namespace gradwire {

/// The protocol for joining a dynamic group. It checks that no live member has this worker's name
/// or rank, then announces the worker to every earlier member, which can then find it by name.
class DynamicJoin {
 public:
  explicit DynamicJoin(Peers& peers);

  /// Call it once, in a dynamic group.
  void enter();
  /// Ends when every earlier member has answered or is lost.
  Promise<bool>& entered() { return entered_; }

 private:
  void ask(const std::vector<PeerId>& members);
  void answered(PeerId member, bool alive);
  void acknowledge(PeerId newcomer);
  bool conflicts_with(PeerId member);

  Peers& peers_;
  Promise<bool> entered_;

  Mutex mutex_;
  std::set<PeerId> awaited_ GUARDED_BY(mutex_);
  std::vector<PeerId> unasked_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
