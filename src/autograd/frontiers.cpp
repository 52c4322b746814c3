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

/// A cache entry hides which Recvs it covers. So a walk goes on through the newest cached nodes, up
/// to this number and this difference in depth, which keeps the frontiers of residual chains short.
constexpr size_t kMostRevisited = 256;
constexpr uint64_t kRevisitedDepth = 8;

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

Frontiers::~Frontiers() {
  if (cache_) cache_->remove(added_to_cache_);
}

RemoteEdge Frontiers::remote_edge(SendId send_id, const NodePtr& history, Message& message) {
  Summary* summary = nullptr;
  std::vector<Node*> visited;
  {
    const MutexLock lock(mutex_);
    starts_.push_back(history);
    summary = summarise(history.get(), visited);
  }
  Upstream upstream = summary != nullptr ? upstream_of(summary, message) : Upstream();
  if (!visited.empty()) add_to_cache(visited, summary, upstream);
  upstream.send_ids.insert(std::ranges::upper_bound(upstream.send_ids, send_id), send_id);
  return {send_id, std::move(upstream.send_ids), upstream.depth + 1, std::move(upstream.groups)};
}

/// Merges the frontiers of the nearest Recvs. Wide summaries among the nearest are merged first,
/// and kept for the rest of the message. They can nest as deep as the message is long.
Upstream Frontiers::upstream_of(Summary* summary, Message& message) {
  if (!message.uses_groups_) {
    std::vector<const Recv*> recvs;
    std::vector<const Upstream*> cached;
    for (const Summary* each : nearest(summary, message)) {
      each->cached ? cached.push_back(each->cached.get()) : recvs.push_back(each->recv);
    }
    return message.merger_.merge(recvs, cached);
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
    if (part->cached) {
      visit.merged.push_back(part->cached.get());
    } else if (part == visit.summary || (part->recv != nullptr && !is_wide(*part->recv))) {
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

/// Adds those of `nodes` whose Upstream is at hand: the one of `summary`, or the empty one.
void Frontiers::add_to_cache(const std::vector<Node*>& nodes, const Summary* summary,
                             const Upstream& upstream) {
  const auto copy = std::make_shared<const Upstream>(upstream);
  const auto empty = summary == nullptr ? copy : std::make_shared<const Upstream>();
  const MutexLock lock(mutex_);
  for (Node* node : nodes) {
    const Summary* own = known_.at(node);
    if (own != nullptr && own != summary) continue;
    cache_->add(node, own != nullptr ? copy : empty);
    added_to_cache_.push_back(node);
  }
}

/// False if `node` must be walked.
bool Frontiers::summarise_from_cache(Node* node) {
  const std::shared_ptr<const Upstream> cached = cache_ ? cache_->find(node) : nullptr;
  if (!cached) return false;
  Summary* summary = nullptr;
  if (cached->depth > 0) {
    revisited_depth_ = std::max(revisited_depth_, cached->depth);
    if (cached->depth + kRevisitedDepth > revisited_depth_ && revisited_++ < kMostRevisited)
      return false;
    summary = &summaries_.emplace_back(Summary{summaries_.size(), nullptr, {}, {}, cached});
  }
  known_.emplace(node, summary);
  return true;
}

Frontiers::Summary* Frontiers::summarise(Node* start, std::vector<Node*>& visited) {
  struct Visit {
    Node* node;
    size_t next_edge = 0;
  };
  std::vector<Visit> path;
  const auto reach = [&](Node* node) {
    mutex_.assume_held();
    if (known_.contains(node)) return;
    if (cache_) visited.push_back(node);
    if (!summarise_from_cache(node)) path.push_back({node});
  };
  reach(start);
  while (!path.empty()) {
    Visit& visit = path.back();
    if (visit.next_edge == visit.node->num_outputs()) {
      known_.emplace(visit.node, combine(*visit.node));
      path.pop_back();
      continue;
    }
    Node* next = visit.node->next_edge(visit.next_edge++).function.get();
    if (next != nullptr) reach(next);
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
    if (input->is_union() && input->parts.size() <= kSmallUnion) {
      parts.insert(parts.end(), input->parts.begin(), input->parts.end());
    } else {
      parts.push_back(input);
    }
  }
  sort_unique(parts, &Summary::serial);
  for (Summary* input : inputs) {
    if (input->is_union() && input->parts == parts) return input;
  }
  return &summaries_.emplace_back(Summary{summaries_.size(), nullptr, std::move(parts)});
}

/// The Recvs of `summary` that are not upstream of another. Visits from new to old, so that by the
/// time a summary's turn comes it is known whether a Recv covers it. A wide union that `message`
/// has searched before is not searched again, and stands for its Recvs in the result.
std::vector<Frontiers::Summary*> Frontiers::nearest(Summary* summary, Message& message) {
  if (!summary->is_union()) return {summary};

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
    if (!covered && (!next->is_union() || is_repeat)) {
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
