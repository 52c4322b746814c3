#pragma once

#include <memory>
#include <utility>

#include "base/embedder.h"
#include "base/fork_detector.h"
#include "base/log.h"
#include "base/parameter_lock.h"
#include "base/scheduler.h"
#include "base/timeline.h"

namespace gradwire {

/// The services that every layer of one worker uses: scheduler, embedder, log and timeline.
struct Environment {
  Scheduler& scheduler;
  Embedder& embedder;
  /// Owns all the layers, and the two above.
  std::weak_ptr<void> owner = {};
  ForkDetector process = {};
  mutable Timeline timeline = {};
  mutable Log log = {scheduler, embedder};
  mutable ParameterLock parameter_lock = {};
  /// Taken through GradLock. It also keeps the writers of `parameter_lock` apart.
  mutable std::recursive_mutex grad_mutex = {};

  /// For handles that may outlive their worker: keeps every layer in memory, though not running.
  template <class Layer>
  std::shared_ptr<Layer> share(Layer* layer) const {
    return {owner.lock(), layer};
  }

  /// Frees `garbage` on a pool thread, since freeing a user's object can run any code.
  template <class T>
  void discard(T garbage) const {
    scheduler.post(Lane::kPrompt, [garbage = std::move(garbage)] {});
  }

  void refuse_if_inherited() const {
    if (process.inherited()) {
      throw Error("a forked process cannot use the gradwire worker of its parent");
    }
  }
};

}  // namespace gradwire
