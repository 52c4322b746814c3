#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "base/mutex.h"
#include "rpc/call_state.h"

namespace gradwire {

class Invocation;

/// A list of the requests that have reached this worker and have no answer yet. Thread-safe.
class InboundCallTable {
 public:
  /// An invocation's node in the intrusive list, which spares every call an allocation.
  class ListNode {
   public:
    void note_started() { started_.store(true, std::memory_order_relaxed); }
    /// The invocation's destructor begins with this.
    void leave();

   private:
    friend class InboundCallTable;

    InboundCallTable* list_ = nullptr;
    const Invocation* invocation_ = nullptr;
    TimePoint arrival_;
    std::atomic<bool> started_ = false;
    ListNode* previous_ = this;  // these two are guarded by the list's mutex
    ListNode* next_ = this;
  };

  void add(Invocation& invocation, TimePoint now);

  /// The `most` that came first.
  std::vector<CallState> oldest(size_t most);

 private:
  Mutex mutex_;
  ListNode sentinel_ GUARDED_BY(mutex_);  // closes the ring
};

}  // namespace gradwire
