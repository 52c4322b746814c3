#include "autograd/upstream.h"

#include <algorithm>
#include <set>

namespace gradwire {
namespace {

/// A worker's entries in a wide frontier become a group if there are at least this many.
constexpr size_t kSmallestGroup = 4;

GlobalId group_id(const std::shared_ptr<const SendGroup>& group) {
  return group->id;
}

void add_to(Upstream& upstream, const Frontier& send_ids, const SendGroups& groups) {
  upstream.send_ids.insert(upstream.send_ids.end(), send_ids.begin(), send_ids.end());
  upstream.groups.insert(upstream.groups.end(), groups.begin(), groups.end());
}

void normalize(Upstream& upstream) {
  std::ranges::sort(upstream.send_ids);
  upstream.send_ids.erase(std::ranges::unique(upstream.send_ids).begin(), upstream.send_ids.end());
  std::ranges::sort(upstream.groups, {}, group_id);
  upstream.groups.erase(std::ranges::unique(upstream.groups, {}, group_id).begin(),
                        upstream.groups.end());
}

/// Whether `recv` names its nearest Sends of `worker` one by one. Otherwise it supersedes none of
/// that worker's: a group of its own may contain them, and two Recvs could drop each other's.
bool lists_sends_of(const Recv& recv, PeerId worker) {
  return std::ranges::none_of(recv.remote_edge.groups,
                              [&](const auto& group) { return group->worker == worker; });
}

/// For a Send that is upstream of `recv`: whether a nearer one has taken its place in the frontier.
bool supersedes(const Recv& recv, const SendId& send_id) {
  return !std::ranges::binary_search(recv.remote_edge.frontier, send_id) &&
         lists_sends_of(recv, creator_of(send_id.id));
}

/// Adds to `old` at least what `recv` supersedes of both `upstream` and `sent`, the Send at one of
/// its dependency edges.
void add_superseded(const Recv& recv, const RemoteEdge& sent, const Upstream& upstream,
                    Upstream& old) {
  const bool sent_is_shorter = sent.frontier.size() <= upstream.send_ids.size();
  for (const SendId& send_id : sent_is_shorter ? sent.frontier : upstream.send_ids) {
    if ((sent_is_shorter || std::ranges::binary_search(sent.frontier, send_id)) &&
        supersedes(recv, send_id)) {
      old.send_ids.push_back(send_id);
    }
  }
  std::ranges::copy_if(sent.groups, std::back_inserter(old.groups),
                       [&](const auto& group) { return lists_sends_of(recv, group->worker); });
}

}  // namespace

Upstream FrontierMerger::merge(const std::vector<const Recv*>& recvs,
                               const std::vector<const Upstream*>& merged) {
  Upstream upstream;
  for (const Recv* recv : recvs) {
    const auto is_foreign = [this](const SendId& send_id) {
      return creator_of(send_id.id) != self_;
    };
    std::ranges::copy_if(recv->remote_edge.frontier, std::back_inserter(upstream.send_ids),
                         is_foreign);
    std::ranges::copy_if(recv->remote_edge.groups, std::back_inserter(upstream.groups),
                         [this](const auto& group) { return group->worker != self_; });
    upstream.depth = std::max(upstream.depth, recv->remote_edge.depth);
  }
  for (const Upstream* part : merged) {
    add_to(upstream, part->send_ids, part->groups);
    upstream.depth = std::max(upstream.depth, part->depth);
  }
  if (!groups_wide_ && !upstream.groups.empty()) {
    std::unordered_set<GlobalId> seen;
    append_members(std::exchange(upstream.groups, {}), seen, upstream.send_ids);
  }
  normalize(upstream);
  if (recvs.size() + merged.size() > 1) drop_superseded(recvs, upstream);
  if (groups_wide_ && upstream.send_ids.size() + upstream.groups.size() > kWide)
    make_groups(upstream);
  return upstream;
}

/// Drops the Sends that were in a frontier on the way out and have a nearer one in it now.
void FrontierMerger::drop_superseded(const std::vector<const Recv*>& recvs, Upstream& upstream) {
  Upstream old;
  // Many Recvs may have an edge to one wide node. Those from one sender supersede much the same.
  std::set<std::pair<const Node*, PeerId>> wide_edges;
  for (const Recv* recv : recvs) {
    for (const Edge& edge : recv->next_edges()) {
      const Send* send = node_as<Send>(edge.function.get());
      if ((send == nullptr || send->remote_edge.frontier.size() > kWide) &&
          !wide_edges.emplace(edge.function.get(), creator_of(recv->remote_edge.send.id)).second) {
        continue;
      }
      if (send != nullptr) {
        add_superseded(*recv, send->remote_edge, upstream, old);
      } else if (wide_edges.size() <= kWide) {  // each costs a look at all of `upstream`
        drop_superseded(*recv, static_cast<const Junction&>(*edge.function), upstream);
      }
    }
  }
  normalize(old);
  std::erase_if(upstream.send_ids, [&](const SendId& send_id) {
    return std::ranges::binary_search(old.send_ids, send_id);
  });
  std::erase_if(upstream.groups, [&](const auto& group) {
    return std::ranges::binary_search(old.groups, group->id, {}, group_id);
  });
}

void FrontierMerger::drop_superseded(const Recv& recv, const Junction& junction,
                                     Upstream& upstream) {
  const auto entry = behind_.try_emplace(&junction);
  Upstream& behind = entry.first->second;
  if (entry.second) {
    for (const Edge& edge : junction.next_edges()) {
      const Send* send = node_as<Send>(edge.function.get());
      if (send != nullptr) add_to(behind, send->remote_edge.frontier, send->remote_edge.groups);
    }
    normalize(behind);
  }
  const auto has_send = [&](const SendId& send_id) {
    return std::ranges::binary_search(behind.send_ids, send_id);
  };
  const auto has_group = [&](const auto& group) {
    return std::ranges::binary_search(behind.groups, group->id, {}, group_id);
  };
  std::erase_if(upstream.send_ids, [&](const SendId& send_id) {
    return has_send(send_id) && supersedes(recv, send_id);
  });
  std::erase_if(upstream.groups, [&](const auto& group) {
    if (!lists_sends_of(recv, group->worker)) return false;
    const auto [known, is_new] = contains_.try_emplace({&junction, group->id});
    if (is_new) {
      known->second = has_group(group) || (std::ranges::all_of(group->send_ids, has_send) &&
                                           std::ranges::all_of(group->groups, has_group));
    }
    return known->second;
  });
}

void FrontierMerger::make_groups(Upstream& upstream) {
  std::map<PeerId, Upstream> by_worker;
  for (const SendId& send_id : upstream.send_ids)
    by_worker[creator_of(send_id.id)].send_ids.push_back(send_id);
  for (const auto& group : upstream.groups) by_worker[group->worker].groups.push_back(group);
  upstream.send_ids.clear();
  upstream.groups.clear();
  for (auto& [worker, entries] : by_worker) {
    if (entries.send_ids.size() + entries.groups.size() < kSmallestGroup) {
      add_to(upstream, entries.send_ids, entries.groups);
    } else {
      upstream.groups.push_back(std::make_shared<const SendGroup>(
          make_id(self_, numbers_++), worker, std::move(entries.send_ids),
          std::move(entries.groups)));
    }
  }
  normalize(upstream);
}

}  // namespace gradwire
