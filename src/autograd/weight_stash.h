#pragma once

#include <atomic>
#include <memory>
#include <unordered_set>
#include <vector>

#include "base/ids.h"
#include "torch_internals/node_observer.h"

namespace gradwire {

class Contexts;
class ContextState;

/// The value that one parameter had before another trainer's update, for the graphs of one context.
struct StashedWeight {
  /// The parameter's memory, the bytes that it takes there, and its version before the update.
  const c10::Storage original;
  const size_t first_byte;
  const size_t end_byte;
  const uint32_t version;
  /// A copy of `original`, which the contexts share.
  const std::shared_ptr<const c10::Storage> copy;
  /// Set when the context's own trainer updates the parameter too, which makes its graphs stale.
  std::atomic<bool> overwritten = false;
};

/// The stashed weights of one context. Thread-safe.
///
/// Most belong to the saved tensors that `WeightUpdate` points at them. But a graph that no Send
/// leads to yet, such as that of a remote value, cannot be found. For such graphs the stash keeps
/// the weights, and points each node at them just before it runs.
class WeightStash {
 public:
  WeightStash();
  WeightStash(const WeightStash&) = delete;
  WeightStash& operator=(const WeightStash&) = delete;
  ~WeightStash();

  /// A message of the context has come or gone, so its graphs may have grown.
  void note_message() { messages_.fetch_add(1, std::memory_order_relaxed); }

 private:
  friend class WeightUpdate;
  struct State;

  std::atomic<uint64_t> messages_ = 0;
  /// Made by the first update that concerns this context. Guarded by the lock that orders updates.
  std::shared_ptr<State> state_;
  std::shared_ptr<NodeObserver> observer_;
};

/// A scope around one trainer's update of some parameters, so that the backward passes of other
/// trainers still use the weights that their forward passes saw. This is PipeDream's weight
/// stashing. It copies only parameters that such a graph has saved. Updates must not overlap, and
/// the passes of other trainers should be paused. The GIL must not be held.
class WeightUpdate {
 public:
  /// References are counted, so `parameters` must be the caller's only handles on them, and
  /// `holds_accumulators` says whether it has one on each accumulator.
  WeightUpdate(Contexts& contexts, PeerId self, PeerId trainer,
               const std::vector<const at::Tensor*>& parameters, bool holds_accumulators);
  WeightUpdate(const WeightUpdate&) = delete;
  WeightUpdate& operator=(const WeightUpdate&) = delete;
  ~WeightUpdate();

  /// Call it after the update. `overlapped` says whether a function of a context ran meanwhile:
  /// what that saved is neither the old weight nor the new one, and is left to torch's own check.
  void finish(const std::function<bool(GlobalId context)>& overlapped);

  /// The number of copies that this process holds.
  static size_t copies();

 private:
  struct Weight;
  struct Graph;

  void stash_reachable(Graph& graph, const std::vector<Node*>& nodes);
  bool may_be_saved_elsewhere(const Weight& weight) const;
  std::shared_ptr<StashedWeight> stash(Graph& graph, size_t index);

  const PeerId self_;
  const PeerId trainer_;
  std::vector<Weight> weights_;
  std::vector<Graph> graphs_;
};

}  // namespace gradwire
