#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "base/mutex.h"
#include "torch_internals/identity.h"

namespace gradwire {

/// The set of leaves that have got a gradient in each trainer's latest context, and that no
/// optimizer has stepped or cleared since. It outlasts the context, so that a step on `.grad` can
/// be refused. It keeps only the leaves' addresses. Thread-safe.
class UnusedGradients {
 public:
  void add(GlobalId context, const std::vector<const void*>& leaves) {
    const MutexLock lock(mutex_);
    Entry& entry = by_trainer_[creator_of(context)];
    if (std::exchange(entry.context, context) != context) entry.leaves.clear();
    entry.leaves.insert(entry.leaves.end(), leaves.begin(), leaves.end());
    std::ranges::sort(entry.leaves);
    entry.leaves.erase(std::unique(entry.leaves.begin(), entry.leaves.end()), entry.leaves.end());
  }

  /// Removes the given tensors, and tells whether any was there.
  template <class Tensors>
  bool take(PeerId trainer, const Tensors& tensors) {
    const MutexLock lock(mutex_);
    const auto entry = by_trainer_.find(trainer);
    if (entry == by_trainer_.end() || entry->second.leaves.empty()) return false;
    std::vector<const void*> taken;
    taken.reserve(tensors.size());
    for (const auto& tensor : tensors) taken.push_back(identity_of(tensor));
    std::ranges::sort(taken);
    return std::erase_if(entry->second.leaves, [&](const void* leaf) {
             return std::ranges::binary_search(taken, leaf);
           }) > 0;
  }

  void forget(PeerId trainer) {
    const MutexLock lock(mutex_);
    by_trainer_.erase(trainer);
  }

 private:
  struct Entry {
    GlobalId context = 0;
    std::vector<const void*> leaves;  // sorted
  };

  Mutex mutex_;
  std::unordered_map<PeerId, Entry> by_trainer_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
