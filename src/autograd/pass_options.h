#pragma once

#include <memory>

#include "autograd/nodes.h"
#include "autograd/wanted_sends.h"

namespace gradwire {

/// The options of a backward pass, which the root sets for every worker.
struct PassOptions {
  /// The context that the pass runs in.
  GlobalId context = 0;
  /// Whether gradients go to that context rather than to `.grad`.
  bool into_context = false;
  bool keep_graph = false;
  bool create_graph = false;
  bool deterministic = false;
  bool check_nan = false;
  /// Under `autograd.grad` or `inputs=`: the root's Sends that lead to an input. Only what
  /// leads to those runs, and no other worker's leaf gets a gradient.
  std::shared_ptr<WantedSends> wanted = nullptr;

  /// Whether a gradient will come over this edge. Both its ends reach the same answer.
  bool includes(const RemoteEdge& remote_edge) const {
    return !wanted || wanted->intersects(remote_edge);
  }

  void write(Writer& out) const {
    out.put(context).put(into_context).put(keep_graph).put(create_graph).put(deterministic);
    out.put(check_nan).put(wanted != nullptr);
    if (wanted) out.put(wanted->ids);
  }

  static PassOptions read(Reader& in) {
    PassOptions options{in.get<GlobalId>(), in.get<bool>(), in.get<bool>(),
                        in.get<bool>(),     in.get<bool>(), in.get<bool>()};
    if (in.get<bool>()) options.wanted = std::make_shared<WantedSends>(in.get_list<GlobalId>());
    return options;
  }
};

}  // namespace gradwire
