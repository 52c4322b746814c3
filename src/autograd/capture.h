#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "autograd/discovery.h"
#include "autograd/gradients.h"
#include "base/environment.h"
#include "torch_internals/leaves.h"
#include "torch_internals/node_observer.h"

namespace gradwire {

/// Given a node, the parameters of the DistributedDataParallel module whose output it marks, if
/// any.
using FindReplicated = std::function<std::vector<at::Tensor>(Node&)>;

/// The collector that adds the gradients of a subgraph's leaves to a context, and not to `.grad`.
///
/// The engine captures the gradients, so nodes that other passes share are never touched and a
/// failed pass adds nothing. A leaf's hooks run afterwards, while its `.grad` is the context's
/// gradient. DDP is the exception: its hooks must run in the engine. Anything else that needs
/// `.grad` during the pass is refused. A Capture must live on the thread that runs the pass.
class Capture {
 public:
  Capture(const Environment& env, const LocalSubgraph& subgraph, Gradients& gradients,
          const FindReplicated& find_replicated);

  /// The leaves that the engine must capture, and the ends that it must run.
  const edge_list& captured() const { return captured_; }
  const edge_list& executed() const { return executed_; }
  /// Whether the pass runs a custom Function or a hook, either of which may write `.grad`.
  bool has_user_code() const { return observer_.has_value(); }

  /// `results` begins with the gradients of `captured`.
  void finish(const variable_list& results, bool create_graph);

 private:
  void refuse_writers_of_grad();
  void accumulate(Node& accumulator, const at::Tensor& gradient);

  const Environment& env_;
  Gradients& gradients_;
  edge_list captured_;
  edge_list executed_;
  std::optional<GradientsInPlace> replicated_;
  /// The engine's task for the pass, once its first node has run. Any other task is an inner pass.
  std::optional<int> task_;
  /// The leaves whose `.grad` an inner pass has written.
  std::vector<WeakTensor> written_;
  std::optional<NodeObserver> observer_;
};

}  // namespace gradwire
