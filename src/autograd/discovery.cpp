#include "autograd/discovery.h"

#include <c10/util/flat_hash_map.h>

#include "torch_internals/engine.h"

namespace gradwire {
namespace {

void set_priority_for(Node& node, const PassOptions& options) {
  constexpr uint64_t kAboveAllSends = uint64_t{1} << 62;
  const uint64_t priority = priority_of(node);
  if (options.deterministic && priority < kAboveAllSends) {
    // torch's priorities count per thread, so they depend on which thread ran which handler.
    set_priority(node, kAboveAllSends + height_of(node));
  } else if (priority == 0) {
    set_priority(node, 1);  // a gate, at 0, must not block while this node is ready
  }
}

/// Sorts `node` into `subgraph`. False if the pass does not go through it.
bool classify(Node* node, const PassOptions& options, LocalSubgraph& subgraph) {
  if (Send* send = node_as<Send>(node)) {
    if (!options.includes(send->remote_edge)) return false;
    subgraph.sends.push_back(send);
  } else if (Recv* recv = node_as<Recv>(node)) {
    if (!options.includes(recv->remote_edge)) return false;
    subgraph.recvs.push_back(recv);
  } else {
    set_priority_for(*node, options);
    subgraph.others.push_back(node);
  }
  return true;
}

}  // namespace

LocalSubgraph discover(const edge_list& starts, const PassOptions& options) {
  LocalSubgraph subgraph;
  ska::flat_hash_set<Node*> seen;
  std::vector<const Edge*> stack;
  const auto follow = [&](const edge_list& edges) {
    bool any = false;
    for (const Edge& edge : edges) {
      any = any || edge.is_valid();
      if (edge.is_valid() && seen.insert(edge.function.get()).second) stack.push_back(&edge);
    }
    return any;
  };
  follow(starts);
  while (!stack.empty()) {
    const Edge& edge = *stack.back();
    stack.pop_back();
    Node* node = edge.function.get();
    if (!classify(node, options, subgraph)) continue;
    const bool has_edges = follow(node->next_edges());
    if (!has_edges || node_as<Recv>(node) != nullptr) subgraph.ends.push_back(edge);
  }
  return subgraph;
}

LocalSubgraph discover_running(Recv& first, PassOptions& options) {
  const std::vector<Node*> nodes = running_task_nodes(first);
  if (running_task_has_inputs()) {
    std::vector<GlobalId> wanted;
    for (Node* node : nodes) {
      if (const Send* send = node_as<Send>(node)) wanted.push_back(send->remote_edge.send.id);
    }
    std::ranges::sort(wanted);
    options.wanted = std::make_shared<WantedSends>(std::move(wanted));
  }
  LocalSubgraph subgraph;
  for (Node* node : nodes) classify(node, options, subgraph);
  return subgraph;
}

void append_reachable(Node& start, std::unordered_set<Node*>& seen, std::vector<Node*>& nodes) {
  size_t next = nodes.size();
  if (seen.insert(&start).second) nodes.push_back(&start);
  for (; next < nodes.size(); ++next) {
    for (const Edge& edge : nodes[next]->next_edges()) {
      Node* node = edge.function.get();
      if (node != nullptr && seen.insert(node).second) nodes.push_back(node);
    }
  }
}

}  // namespace gradwire
