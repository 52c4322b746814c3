#include "autograd/missing_edges.h"

#include "autograd/discovery.h"
#include "base/mutex.h"
#include "base/text.h"
#include "gradwire/error.h"
#include "torch_internals/engine.h"
#include "torch_internals/node_observer.h"

namespace gradwire {
namespace {

/// The Recvs that `start` leads to and that lack a dependency edge.
std::unordered_set<const Recv*> incomplete_recvs_from(Node& start) {
  std::unordered_set<Node*> seen;
  std::vector<Node*> nodes;
  append_reachable(start, seen, nodes);
  std::unordered_set<const Recv*> recvs;
  for (Node* node : nodes) {
    const Recv* recv = node_as<Recv>(node);
    if (recv != nullptr && recv->missing_context != 0) recvs.insert(recv);
  }
  return recvs;
}

void refuse_missing_edges(Node& root, bool /*inner*/) {
  // A CallbackNode is the root of a gated pass, which PassTable::require checks.
  if (!running_task_has_inputs() || node_as<CallbackNode>(&root) != nullptr) return;
  const std::unordered_set<const Recv*> recvs = incomplete_recvs_from(root);
  if (recvs.empty()) return;
  for (Node* input : running_task_last_inputs()) {
    const std::unordered_set<const Recv*> upstream = incomplete_recvs_from(*input);
    // NOLINTNEXTLINE(*-pointer-iteration-order): any of them is an example
    for (const Recv* recv : recvs) {
      if (upstream.contains(recv)) continue;
      throw Error(concat("Could not find autograd context with id: ", recv->missing_context,
                         ". It has been left, but a tensor from it is part of this pass and may "
                         "depend on the inputs. A backward pass must run inside the context of its "
                         "calls; detach tensors that outlive theirs"));
    }
  }
}

struct CachedObserver {
  Mutex mutex;
  std::weak_ptr<const NodeObserver> observer GUARDED_BY(mutex);
};

}  // namespace

std::shared_ptr<const NodeObserver> missing_edge_observer() {
  static auto& cache = *new CachedObserver();  // never freed, since threads may outlive `main`
  const MutexLock lock(cache.mutex);
  std::shared_ptr<const NodeObserver> observer = cache.observer.lock();
  if (!observer) {
    observer = std::make_shared<NodeObserver>(NodeObserver::Reach::kRoots, refuse_missing_edges);
    cache.observer = observer;
  }
  return observer;
}

}  // namespace gradwire
