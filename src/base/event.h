#pragma once

#include <atomic>
#include <condition_variable>

#include "base/clock.h"
#include "base/mutex.h"

namespace gradwire {

/// A flag to spin or sleep on. Setting it is one atomic store unless someone sleeps.
/// Whoever sets it must keep it alive until `set` returns.
class Event {
 public:
  bool is_set() const { return set_.load(); }
  void reset() { set_.store(false); }

  void set() {
    set_.store(true);
    if (sleepers_.load() == 0) return;
    // A sleeper is now either past its check of the flag and waiting, or still to make it.
    mutex_.lock();
    mutex_.unlock();
    changed_.notify_all();
  }

  /// Whether the flag was set in time. Prefer Scheduler::wait, which also gives up a slot.
  bool sleep_until(TimePoint deadline) {
    MutexLock lock(mutex_);
    ++sleepers_;
    const bool in_time = changed_.wait_until(lock, deadline, [this] { return is_set(); });
    --sleepers_;
    return in_time;
  }

 private:
  std::atomic<bool> set_ = false;
  std::atomic<int> sleepers_ = 0;
  Mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace gradwire
