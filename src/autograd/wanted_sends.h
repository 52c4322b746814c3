#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "autograd/nodes.h"
#include "base/mutex.h"

namespace gradwire {

/// The set of a root's Sends that lead to an input of its pass. Thread-safe.
class WantedSends {
 public:
  explicit WantedSends(std::vector<GlobalId> sorted_ids) : ids(std::move(sorted_ids)) {}

  const std::vector<GlobalId> ids;

  /// Whether one of them is in the frontier of `remote_edge`. Searches each group only once.
  bool intersects(const RemoteEdge& remote_edge) {
    const MutexLock lock(mutex_);
    const auto is_new = [this](GlobalId id) {
      mutex_.assume_held();
      return groups_.emplace(id, false).second;
    };
    walk_groups(remote_edge.groups, is_new, [this](const SendGroup& group) {
      mutex_.assume_held();
      groups_[group.id] = any_in(group.send_ids, group.groups);
    });
    return any_in(remote_edge.frontier, remote_edge.groups);
  }

 private:
  bool any_in(const Frontier& send_ids, const SendGroups& groups) const REQUIRES(mutex_) {
    const auto is_wanted = [this](GlobalId id) { return std::ranges::binary_search(ids, id); };
    const auto has_wanted = [this](const auto& group) {
      mutex_.assume_held();
      return groups_.at(group->id);
    };
    return std::ranges::any_of(send_ids, is_wanted, &SendId::id) ||
           std::ranges::any_of(groups, has_wanted);
  }

  Mutex mutex_;
  /// Whether the group with this id has one of the Sends.
  std::unordered_map<GlobalId, bool> groups_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
