#include "autograd/frontiers.h"

#include <algorithm>
#include <map>

namespace gradwire {
namespace {

/// A union this small is copied into the next, so that repeated inputs do not form a chain.
constexpr size_t kSmallUnion = 32;

/// Proving a Recv redundant only shortens a frontier, so the search for proof may stop early.
constexpr ptrdiff_t kSearchBudget = 64;
constexpr ptrdiff_t kSearchBudgetPerResult = 16;

template <class T, class Key = std::identity>
void sort_unique(std::vector<T>& items, Key key = {}) {
  std::ranges::sort(items, {}, key);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

/// Adds the Sends that were in the frontier on the way out and have a nearer one in it now.
void add_superseded(const Recv& recv, Frontier& superseded) {
  for (const Edge& link : recv.next_edges()) {
    const Frontier& before = static_cast<const Send&>(*link.function).crossing.frontier;
    std::ranges::set_difference(before, recv.crossing.frontier, std::back_inserter(superseded));
  }
}

}  // namespace

Crossing Frontiers::crossing(SendName name, const NodePtr& history) {
  std::vector<const Recv*> recvs;
  {
    const std::lock_guard lock(mutex_);
    starts_.push_back(history);
    recvs = nearest(summarise(history.get()));
  }
  Crossing crossing{name, {}, 1};
  Frontier candidates{name};
  Frontier superseded;
  for (const Recv* recv : recvs) {
    crossing.depth = std::max(crossing.depth, recv->crossing.depth + 1);
    std::ranges::copy_if(
        recv->crossing.frontier, std::back_inserter(candidates),
        [&](const SendName& other) { return creator_of(other.id) != creator_of(name.id); });
    if (recvs.size() > 1) add_superseded(*recv, superseded);
  }
  sort_unique(candidates);
  sort_unique(superseded);
  std::ranges::set_difference(candidates, superseded, std::back_inserter(crossing.frontier));
  return crossing;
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
/// time a summary's turn comes it is known whether a Recv covers it.
std::vector<const Recv*> Frontiers::nearest(Summary* summary) {
  if (summary == nullptr) return {};
  if (summary->recv != nullptr) return {summary->recv};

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
    if (!covered && next->recv != nullptr) {
      found.push_back(next);
      budget += kSearchBudgetPerResult;
    }
    const bool parts_covered = covered || next->recv != nullptr;
    if (covered && budget <= 0) continue;
    for (Summary* part : next->parts) reach(part, parts_covered);
    if (!covered) continue;
    for (Summary* part : next->pruned) reach(part, true);
    budget -= std::ssize(next->parts) + std::ssize(next->pruned);
  }
  std::ranges::reverse(found);
  std::ranges::set_difference(summary->parts, found, std::back_inserter(summary->pruned), {},
                              &Summary::serial, &Summary::serial);
  summary->parts = found;
  std::vector<const Recv*> recvs;
  recvs.reserve(found.size());
  for (const Summary* each : found) recvs.push_back(each->recv);
  return recvs;
}

}  // namespace gradwire
