#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/environment.h"
#include "torch_internals/engine.h"
#include "torch_internals/node_observer.h"

namespace gradwire {

/// A scoped, exclusive lock on the `.grad` of some leaves: no other GradLock of the worker
/// exists meanwhile, and no backward pass adds to them, also none that gradwire has no part in.
/// A thread may nest them. The GIL must not be held.
class GradLock {
 public:
  /// Locks no leaves yet.
  explicit GradLock(const Environment& env);
  GradLock(const GradLock&) = delete;
  GradLock& operator=(const GradLock&) = delete;
  ~GradLock();

  /// Call it at most once.
  void lock_leaves(const std::vector<at::Tensor>& leaves);

  bool holds_accumulators() const { return !accumulators_.empty(); }

  static bool is_held_by_this_thread();

 private:
  void unlock_leaves();

  const ParameterLock::Pause pause_;  // the holder may be waiting for this thread's reader
  const std::lock_guard<std::recursive_mutex> lock_;
  GradLock* const outer_;
  std::vector<NodePtr> accumulators_;
  std::optional<NodeObserver> observer_;
  std::optional<SingleThreadGuard> single_thread_;
};

}  // namespace gradwire
