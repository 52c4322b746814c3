#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "base/mutex.h"
#include "rpc/call_state.h"

namespace gradwire {

class Invocation;

/// The requests that have reached this worker and have no answer yet. Thread-safe.
class InboundCallTable {
 public:
  /// An invocation's place in the list, which spares every call an allocation.
  class Place {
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
    Place* earlier_ = this;  // these two are guarded by the list's mutex
    Place* later_ = this;
  };

  void add(Invocation& invocation, TimePoint now);

  /// The `most` that came first.
  std::vector<CallState> oldest(size_t most);

 private:
  Mutex mutex_;
  Place ends_ GUARDED_BY(mutex_);  // closes the ring
};

}  // namespace gradwire
