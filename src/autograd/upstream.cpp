#include "autograd/upstream.h"

#include <algorithm>
#include <set>

namespace gradwire {
namespace {

/// A worker's share of a wide frontier becomes a group if it has at least this many entries.
constexpr size_t kSmallestGroup = 4;

GlobalId group_id(const std::shared_ptr<const SendGroup>& group) {
  return group->id;
}

void add_to(Upstream& upstream, const Frontier& names, const SendGroups& groups) {
  upstream.names.insert(upstream.names.end(), names.begin(), names.end());
  upstream.groups.insert(upstream.groups.end(), groups.begin(), groups.end());
}

void normalize(Upstream& upstream) {
  std::ranges::sort(upstream.names);
  upstream.names.erase(std::ranges::unique(upstream.names).begin(), upstream.names.end());
  std::ranges::sort(upstream.groups, {}, group_id);
  upstream.groups.erase(std::ranges::unique(upstream.groups, {}, group_id).begin(),
                        upstream.groups.end());
}

/// Whether `recv` names its nearest Sends of `worker` one by one. Otherwise it supersedes none of
/// that worker's: a group of its own may contain them, and two Recvs could drop each other's.
bool is_spelled_out(const Recv& recv, PeerId worker) {
  return std::ranges::none_of(recv.remote_edge.groups,
                              [&](const auto& group) { return group->worker == worker; });
}

/// For a Send that is upstream of `recv`: whether a nearer one has taken its place in the frontier.
bool supersedes(const Recv& recv, const SendId& name) {
  return !std::ranges::binary_search(recv.remote_edge.frontier, name) &&
         is_spelled_out(recv, creator_of(name.id));
}

/// Adds to `old` at least what `recv` supersedes of both `upstream` and `sent`, a Send that it
/// links.
void add_superseded(const Recv& recv, const RemoteEdge& sent, const Upstream& upstream,
                    Upstream& old) {
  const bool sent_is_shorter = sent.frontier.size() <= upstream.names.size();
  for (const SendId& name : sent_is_shorter ? sent.frontier : upstream.names) {
    if ((sent_is_shorter || std::ranges::binary_search(sent.frontier, name)) &&
        supersedes(recv, name)) {
      old.names.push_back(name);
    }
  }
  std::ranges::copy_if(sent.groups, std::back_inserter(old.groups),
                       [&](const auto& group) { return is_spelled_out(recv, group->worker); });
}

}  // namespace

Upstream FrontierMerger::merge(const std::vector<const Recv*>& recvs,
                               const std::vector<const Upstream*>& merged) {
  Upstream upstream;
  for (const Recv* recv : recvs) {
    const auto is_foreign = [this](const SendId& name) { return creator_of(name.id) != self_; };
    std::ranges::copy_if(recv->remote_edge.frontier, std::back_inserter(upstream.names),
                         is_foreign);
    std::ranges::copy_if(recv->remote_edge.groups, std::back_inserter(upstream.groups),
                         [this](const auto& group) { return group->worker != self_; });
    upstream.depth = std::max(upstream.depth, recv->remote_edge.depth);
  }
  for (const Upstream* part : merged) {
    add_to(upstream, part->names, part->groups);
    upstream.depth = std::max(upstream.depth, part->depth);
  }
  if (!groups_wide_ && !upstream.groups.empty()) {
    std::unordered_set<GlobalId> seen;
    append_members(std::exchange(upstream.groups, {}), seen, upstream.names);
  }
  normalize(upstream);
  if (recvs.size() + merged.size() > 1) drop_superseded(recvs, upstream);
  if (groups_wide_ && upstream.names.size() + upstream.groups.size() > kWide) make_groups(upstream);
  return upstream;
}

/// Drops the Sends that were in a frontier on the way out and have a nearer one in it now.
void FrontierMerger::drop_superseded(const std::vector<const Recv*>& recvs, Upstream& upstream) {
  Upstream old;
  // Many Recvs may share a wide link. Those from one sender have much the same to say about it.
  std::set<std::pair<const Node*, PeerId>> wide_links;
  for (const Recv* recv : recvs) {
    for (const Edge& link : recv->next_edges()) {
      const Send* send = node_as<Send>(link.function.get());
      if ((send == nullptr || send->remote_edge.frontier.size() > kWide) &&
          !wide_links.emplace(link.function.get(), creator_of(recv->remote_edge.send.id)).second) {
        continue;
      }
      if (send != nullptr) {
        add_superseded(*recv, send->remote_edge, upstream, old);
      } else if (wide_links.size() <= kWide) {  // each costs a look at all of `upstream`
        drop_superseded(*recv, static_cast<const Junction&>(*link.function), upstream);
      }
    }
  }
  normalize(old);
  std::erase_if(upstream.names,
                [&](const SendId& name) { return std::ranges::binary_search(old.names, name); });
  std::erase_if(upstream.groups, [&](const auto& group) {
    return std::ranges::binary_search(old.groups, group->id, {}, group_id);
  });
}

void FrontierMerger::drop_superseded(const Recv& recv, const Junction& junction,
                                     Upstream& upstream) {
  const auto entry = behind_.try_emplace(&junction);
  Upstream& behind = entry.first->second;
  if (entry.second) {
    for (const Edge& link : junction.next_edges()) {
      const Send* send = node_as<Send>(link.function.get());
      if (send != nullptr) add_to(behind, send->remote_edge.frontier, send->remote_edge.groups);
    }
    normalize(behind);
  }
  const auto has_name = [&](const SendId& name) {
    return std::ranges::binary_search(behind.names, name);
  };
  const auto has_group = [&](const auto& group) {
    return std::ranges::binary_search(behind.groups, group->id, {}, group_id);
  };
  std::erase_if(upstream.names,
                [&](const SendId& name) { return has_name(name) && supersedes(recv, name); });
  std::erase_if(upstream.groups, [&](const auto& group) {
    if (!is_spelled_out(recv, group->worker)) return false;
    const auto [known, is_new] = contains_.try_emplace({&junction, group->id});
    if (is_new) {
      known->second = has_group(group) || (std::ranges::all_of(group->names, has_name) &&
                                           std::ranges::all_of(group->groups, has_group));
    }
    return known->second;
  });
}

void FrontierMerger::make_groups(Upstream& upstream) {
  std::map<PeerId, Upstream> shares;
  for (const SendId& name : upstream.names) shares[creator_of(name.id)].names.push_back(name);
  for (const auto& group : upstream.groups) shares[group->worker].groups.push_back(group);
  upstream.names.clear();
  upstream.groups.clear();
  for (auto& [worker, share] : shares) {
    if (share.names.size() + share.groups.size() < kSmallestGroup) {
      add_to(upstream, share.names, share.groups);
    } else {
      upstream.groups.push_back(std::make_shared<const SendGroup>(
          make_id(self_, numbers_++), worker, std::move(share.names), std::move(share.groups)));
    }
  }
  normalize(upstream);
}

}  // namespace gradwire
