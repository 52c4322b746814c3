#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "autograd/discovery.h"
#include "autograd/gradients.h"

namespace gradwire {

/// Given a node, the parameters of the DistributedDataParallel module whose output it marks, if
/// any.
using FindReplicated = std::function<std::vector<at::Tensor>(Node&)>;

/// Takes the gradients of a part's leaves into a context, and leaves `.grad` alone.
///
/// The engine captures them, so nodes that other passes share are never touched and a failed pass
/// adds nothing. DDP is the exception: its hooks must run in the engine and know only `.grad`.
class Capture {
 public:
  Capture(const Part& part, Gradients& gradients, const FindReplicated& find_replicated);

  /// The leaves that the engine must capture, and the ends that it must run.
  const edge_list& captured() const { return captured_; }
  const edge_list& executed() const { return executed_; }

  /// `results` begins with the gradients of `captured`.
  void finish(const variable_list& results, bool create_graph);

 private:
  Gradients& gradients_;
  edge_list captured_;
  edge_list executed_;
  std::optional<GradientsInPlace> replicated_;
};

}  // namespace gradwire
