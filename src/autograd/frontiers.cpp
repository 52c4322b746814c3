#include "autograd/frontiers.h"

#include <algorithm>
#include <map>

namespace gradwire {
namespace {

/// A union this small is copied into the next, so that repeated inputs do not form a chain.
constexpr size_t kSmallUnion = kWide;

/// Up to this many tensors of a message have their frontiers worked out and sent separately.
constexpr size_t kFewTensors = kWide;

/// Proving a Recv redundant only shortens a frontier, so the search for proof may stop early.
constexpr ptrdiff_t kSearchBudget = 64;
constexpr ptrdiff_t kSearchBudgetPerResult = 16;

template <class T, class Key = std::identity>
void sort_unique(std::vector<T>& items, Key key = {}) {
  std::ranges::sort(items, {}, key);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

bool is_wide(const Recv& recv) {
  return recv.remote_edge.frontier.size() + recv.remote_edge.groups.size() > kWide;
}

}  // namespace

Frontiers::Message::Message(PeerId self, std::atomic<uint64_t>& numbers, size_t tensors)
    : uses_groups_(tensors > kFewTensors), merger_(self, numbers, uses_groups_) {}

RemoteEdge Frontiers::remote_edge(SendId send_id, const NodePtr& history, Message& message) {
  Summary* summary = nullptr;
  {
    const MutexLock lock(mutex_);
    starts_.push_back(history);
    summary = summarise(history.get());
  }
  Upstream upstream = summary != nullptr ? upstream_of(summary, message) : Upstream();
  upstream.send_ids.insert(std::ranges::upper_bound(upstream.send_ids, send_id), send_id);
  return {send_id, std::move(upstream.send_ids), upstream.depth + 1, std::move(upstream.groups)};
}

/// Merges the frontiers of the nearest Recvs. Wide summaries among the nearest are merged first,
/// and kept for the rest of the message. They can nest as deep as the message is long.
Upstream Frontiers::upstream_of(Summary* summary, Message& message) {
  if (!message.uses_groups_) {
    std::vector<const Recv*> recvs;
    for (const Summary* each : nearest(summary, message)) recvs.push_back(each->recv);
    return message.merger_.merge(recvs, {});
  }
  struct Visit {
    Summary* summary;
    std::vector<Summary*> nearest;
    std::vector<const Recv*> recvs = {};
    std::vector<const Upstream*> merged = {};
  };
  std::vector<Visit> path;
  if (!message.merged_.contains(summary)) path.push_back({summary, nearest(summary, message)});
  while (!path.empty()) {
    Visit& visit = path.back();
    if (visit.nearest.empty()) {
      message.merged_.emplace(visit.summary, message.merger_.merge(visit.recvs, visit.merged));
      path.pop_back();
      continue;
    }
    Summary* part = visit.nearest.back();
    if (part == visit.summary || (part->recv != nullptr && !is_wide(*part->recv))) {
      visit.recvs.push_back(part->recv);
    } else if (const auto known = message.merged_.find(part); known != message.merged_.end()) {
      visit.merged.push_back(&known->second);
    } else {
      path.push_back({part, nearest(part, message)});
      continue;
    }
    visit.nearest.pop_back();
  }
  return message.merged_.at(summary);
}

Frontiers::Summary* Frontiers::summarise(Node* start) {
  struct Visit {
    Node* node;
    size_t next_edge = 0;
  };
  std::vector<Visit> path;
  if (!known_.contains(start)) path.push_back({start});
  while (!path.empty()) {
    Visit& visit = path.back();
    if (visit.next_edge == visit.node->num_outputs()) {
      known_.emplace(visit.node, combine(*visit.node));
      path.pop_back();
      continue;
    }
    Node* next = visit.node->next_edge(visit.next_edge++).function.get();
    if (next != nullptr && !known_.contains(next)) path.push_back({next});
  }
  return known_.at(start);
}

/// The summary of a node whose successors all have theirs.
Frontiers::Summary* Frontiers::combine(Node& node) {
  std::vector<Summary*> inputs;
  for (const Edge& edge : node.next_edges()) {
    Summary* input = edge.is_valid() ? known_.at(edge.function.get()) : nullptr;
    if (input != nullptr) inputs.push_back(input);
  }
  sort_unique(inputs, &Summary::serial);
  if (const Recv* recv = node_as<Recv>(&node)) {
    return &summaries_.emplace_back(Summary{summaries_.size(), recv, std::move(inputs)});
  }
  if (inputs.size() <= 1) return inputs.empty() ? nullptr : inputs.front();

  std::vector<Summary*> parts;
  for (Summary* input : inputs) {
    if (input->recv == nullptr && input->parts.size() <= kSmallUnion) {
      parts.insert(parts.end(), input->parts.begin(), input->parts.end());
    } else {
      parts.push_back(input);
    }
  }
  sort_unique(parts, &Summary::serial);
  for (Summary* input : inputs) {
    if (input->recv == nullptr && input->parts == parts) return input;
  }
  return &summaries_.emplace_back(Summary{summaries_.size(), nullptr, std::move(parts)});
}

/// The Recvs of `summary` that are not upstream of another. Visits from new to old, so that by the
/// time a summary's turn comes it is known whether a Recv covers it. A wide union that `message`
/// has searched before is not searched again, and stands for its Recvs in the result.
std::vector<Frontiers::Summary*> Frontiers::nearest(Summary* summary, Message& message) {
  if (summary->recv != nullptr) return {summary};

  const MutexLock lock(mutex_);
  const auto newer = [](const Summary* a, const Summary* b) { return a->serial > b->serial; };
  std::map<Summary*, bool, decltype(newer)> queue{{summary, false}};  // to whether it is covered
  ptrdiff_t uncovered = 1;
  const auto reach = [&](Summary* part, bool covered) {
    const auto [entry, added] = queue.emplace(part, covered);
    if (added && !covered) ++uncovered;
    if (!added && covered && !std::exchange(entry->second, true)) --uncovered;
  };
  ptrdiff_t budget = kSearchBudget;
  std::vector<Summary*> found;
  while (uncovered > 0) {
    const auto [next, covered] = *queue.begin();
    queue.erase(queue.begin());
    uncovered -= covered ? 0 : 1;
    if (covered && budget <= 0) continue;
    const size_t width = next->parts.size() + (covered ? next->pruned.size() : 0);
    const bool is_repeat = message.uses_groups_ && width > kWide &&
                           !message.searched_.insert(next).second && next != summary;
    if (!covered && (next->recv != nullptr || is_repeat)) {
      found.push_back(next);
      budget += kSearchBudgetPerResult;
    }
    if (covered) budget -= static_cast<ptrdiff_t>(std::min(width, kWide));

    const bool parts_covered = covered || next->recv != nullptr;
    if (!is_repeat || (parts_covered && width <= queue.size())) {
      for (Summary* part : next->parts) reach(part, parts_covered);
      if (!covered) continue;
      for (Summary* part : next->pruned) reach(part, true);
    } else if (parts_covered) {  // looks only for what is in the queue already
      for (const auto& entry : queue) {
        if (std::ranges::binary_search(next->parts, entry.first->serial, {}, &Summary::serial)) {
          reach(entry.first, true);
        }
      }
    }
  }
  std::ranges::reverse(found);
  std::ranges::set_difference(summary->parts, found, std::back_inserter(summary->pruned), {},
                              &Summary::serial, &Summary::serial);
  summary->parts = found;
  // A search that prunes a narrow union can leave it wide.
  if (message.uses_groups_ && found.size() > kWide) message.searched_.insert(summary);
  return found;
}

}  // namespace gradwire
