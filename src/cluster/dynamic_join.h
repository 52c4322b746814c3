#pragma once

#include <mutex>
#include <set>
#include <vector>

#include "base/eventual.h"
#include "cluster/peers.h"

namespace gradwire {

/// Enters a dynamic group: makes sure that no live member has this worker's name or rank, then
/// introduces it to every earlier member, who from then on finds it under that name.
class DynamicJoin {
 public:
  explicit DynamicJoin(Peers& peers);

  /// Ends when every earlier member has answered or is lost. Call it once, in a dynamic group.
  Eventual<bool>& enter();

 private:
  void ask(const std::vector<PeerId>& members);
  void answered(PeerId member, bool alive);
  void acknowledge(PeerId newcomer);
  bool is_rival(PeerId member);

  Peers& peers_;
  Eventual<bool> entered_;

  std::mutex mutex_;  // guards everything below
  std::set<PeerId> awaited_;
  std::vector<PeerId> unasked_;
};

}  // namespace gradwire
