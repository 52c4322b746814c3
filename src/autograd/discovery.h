#pragma once

#include <unordered_set>
#include <vector>

#include "autograd/pass_options.h"

namespace gradwire {

/// The nodes of a backward pass on one worker. It points into a graph that the caller keeps alive.
struct LocalSubgraph {
  /// Exactly those that will get a gradient, or a message that there is none.
  std::vector<Send*> sends;
  std::vector<Recv*> recvs;
  /// Where the subgraph ends on this worker: its Recvs, and the nodes with nothing behind them.
  edge_list ends;
  /// All nodes that are neither Sends nor Recvs.
  std::vector<Node*> others;
};

/// Walks from `starts`, through dependency edges too, and prepares the nodes for `options`.
LocalSubgraph discover(const edge_list& starts, const PassOptions& options);

/// The subgraph that the engine is already running on this thread, which has just reached `first`,
/// its first Recv. Fills in `options.wanted`, and prepares the nodes. `ends` stays empty.
LocalSubgraph discover_running(Recv& first, PassOptions& options);

/// Adds to both `seen` and `nodes` each node that `start` is or leads to, and that `seen` lacks.
void append_reachable(Node& start, std::unordered_set<Node*>& seen, std::vector<Node*>& nodes);

}  // namespace gradwire
