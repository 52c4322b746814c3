#pragma once

#include <unordered_map>

#include "autograd/frontiers.h"
#include "autograd/gradients.h"
#include "autograd/weight_stash.h"
#include "base/mutex.h"

namespace gradwire {

/// The Sends, gradients and stashed weights of one context on one worker. It is reference-counted,
/// so that releasing the context never frees memory under a running pass. Thread-safe. It must not
/// be dropped on the I/O thread. In an implicit context, each message has a state for its Sends.
class ContextState {
 public:
  explicit ContextState(std::shared_ptr<UpstreamCache> cache = nullptr)
      : frontiers(std::move(cache)) {}

  Frontiers frontiers;
  Gradients gradients;
  WeightStash weights;

  /// Which passes have run here: into `.grad`, into `gradients`, and the latter through a custom
  /// Function or a hook. These flags show that a step was given the wrong gradients.
  std::atomic<bool> had_plain_pass = false;
  std::atomic<bool> had_context_pass = false;
  std::atomic<bool> had_user_backward = false;

  void add_send(GlobalId id, NodePtr send) {
    const MutexLock lock(mutex_);
    sends_.emplace(id, std::move(send));
  }

  /// Null if there is none.
  NodePtr find_send(GlobalId id) {
    const NodePtr* send = nullptr;
    {
      const MutexLock lock(mutex_);
      if (const auto found = sends_.find(id); found != sends_.end()) send = &found->second;
    }
    return send != nullptr ? *send : NodePtr();  // entries never move or go
  }

  std::vector<NodePtr> sends() {
    std::vector<const NodePtr*> found;
    {
      const MutexLock lock(mutex_);
      for (const auto& [id, send] : sends_) found.push_back(&send);
    }
    std::vector<NodePtr> sends;  // copied outside the lock, since that may take the GIL
    sends.reserve(found.size());
    for (const NodePtr* send : found) sends.push_back(*send);
    return sends;
  }

 private:
  Mutex mutex_;
  std::unordered_map<GlobalId, NodePtr> sends_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
