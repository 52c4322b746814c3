#pragma once

#include <mutex>
#include <unordered_map>

#include "autograd/frontiers.h"
#include "autograd/gradients.h"

namespace gradwire {

/// What one context holds on one worker. It is shared-owned, so that releasing the context never
/// frees memory under a running pass. Thread-safe. It must not be dropped on the I/O thread.
class ContextState {
 public:
  Frontiers frontiers;
  Gradients gradients;

  void add_send(GlobalId id, NodePtr send) {
    const std::lock_guard lock(mutex_);
    sends_.emplace(id, std::move(send));
  }

  /// Null if there is none.
  NodePtr find_send(GlobalId id) {
    const NodePtr* send = nullptr;
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = sends_.find(id); found != sends_.end()) send = &found->second;
    }
    return send != nullptr ? *send : NodePtr();  // entries never move or go
  }

 private:
  std::mutex mutex_;
  std::unordered_map<GlobalId, NodePtr> sends_;  // guarded by `mutex_`
};

}  // namespace gradwire
