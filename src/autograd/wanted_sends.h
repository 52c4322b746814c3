#pragma once

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "autograd/nodes.h"

namespace gradwire {

/// The set of a root's Sends that lead to an input of its pass. Thread-safe.
class WantedSends {
 public:
  explicit WantedSends(std::vector<GlobalId> sorted_ids) : ids(std::move(sorted_ids)) {}

  const std::vector<GlobalId> ids;

  /// Whether one of them is in the frontier of `remote_edge`. Searches each group only once.
  bool intersects(const RemoteEdge& remote_edge) {
    const std::lock_guard lock(mutex_);
    walk_groups(
        remote_edge.groups, [this](GlobalId id) { return groups_.emplace(id, false).second; },
        [this](const SendGroup& group) {
          groups_[group.id] = any_in(group.send_ids, group.groups);
        });
    return any_in(remote_edge.frontier, remote_edge.groups);
  }

 private:
  bool any_in(const Frontier& send_ids, const SendGroups& groups) const {
    const auto is_wanted = [this](GlobalId id) { return std::ranges::binary_search(ids, id); };
    return std::ranges::any_of(send_ids, is_wanted, &SendId::id) ||
           std::ranges::any_of(groups, [this](const auto& group) { return groups_.at(group->id); });
  }

  std::mutex mutex_;
  /// Whether the group with this id has one. Guarded by `mutex_`.
  std::unordered_map<GlobalId, bool> groups_;
};

}  // namespace gradwire
