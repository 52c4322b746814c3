#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "autograd/upstream.h"
#include "base/mutex.h"

namespace gradwire {

/// A table of what is upstream of the nodes behind this worker's Sends in implicit contexts. There
/// each message has its own Frontiers, which would otherwise walk the whole history. Thread-safe.
class UpstreamCache {
 public:
  /// The caller keeps `node` alive until it has called `remove`.
  void add(const Node* node, const std::shared_ptr<const Upstream>& upstream) {
    const MutexLock lock(mutex_);
    Entry& entry = entries_[node];
    if (entry.users++ == 0) entry.upstream = upstream;
  }

  void remove(const std::vector<const Node*>& nodes) {
    const MutexLock lock(mutex_);
    for (const Node* node : nodes) {
      if (--entries_.at(node).users == 0) entries_.erase(node);
    }
  }

  /// Null if `node` is unknown.
  std::shared_ptr<const Upstream> find(const Node* node) {
    const MutexLock lock(mutex_);
    const auto entry = entries_.find(node);
    return entry == entries_.end() ? nullptr : entry->second.upstream;
  }

 private:
  struct Entry {
    std::shared_ptr<const Upstream> upstream;
    size_t users = 0;
  };

  Mutex mutex_;
  std::unordered_map<const Node*, Entry> entries_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
