#pragma once

#include <vector>

#include "autograd/pass_options.h"

namespace gradwire {

/// One worker's part of a backward pass. It points into a graph that the caller keeps alive.
struct LocalSubgraph {
  /// Exactly those that will get a gradient, or word that there is none.
  std::vector<Send*> sends;
  std::vector<Recv*> recvs;
  /// Where the part ends on this worker: its Recvs, and the nodes with nothing behind them.
  edge_list ends;
  /// All nodes that are neither Sends nor Recvs.
  std::vector<Node*> others;
};

/// Walks from `starts`, through the links too, and prepares the nodes for `options`.
LocalSubgraph discover(const edge_list& starts, const PassOptions& options);

/// The part that the engine is already running on this thread, which has just reached `first`, its
/// first Recv. Fills in `options.wanted`, and prepares the nodes. `ends` stays empty.
LocalSubgraph discover_running(Recv& first, PassOptions& options);

}  // namespace gradwire
