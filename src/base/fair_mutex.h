#pragma once

#include <mutex>

#include "base/mutex.h"

namespace gradwire {

/// A mutex that a busy thread can yield to waiters. With a plain one, a thread that unlocks and
/// locks again has the mutex back before a sleeping waiter is awake, however often it does so.
class GRADWIRE_THREAD_SAFETY(capability("mutex")) FairMutex {
 public:
  void lock() GRADWIRE_THREAD_SAFETY(acquire_capability()) {
    if (!mutex_.try_lock()) lock_behind_others();
  }
  void unlock() GRADWIRE_THREAD_SAFETY(release_capability()) { mutex_.unlock(); }

  /// Lets a thread that is already waiting lock first.
  void lock_behind_others() GRADWIRE_THREAD_SAFETY(acquire_capability()) {
    const std::lock_guard first_waiter(entry_mutex_);
    mutex_.lock();
  }

  void let_others_in() REQUIRES(this) {
    unlock();
    lock_behind_others();
  }

  /// As Mutex::assume_held.
  void assume_held() const GRADWIRE_THREAD_SAFETY(assert_capability()) {}

 private:
  std::mutex entry_mutex_;  // held by the thread that gets `mutex_` next
  std::mutex mutex_;
};

/// A scoped lock of a FairMutex.
class GRADWIRE_THREAD_SAFETY(scoped_lockable) FairLock {
 public:
  explicit FairLock(FairMutex& mutex) GRADWIRE_THREAD_SAFETY(acquire_capability(mutex))
      : mutex_(mutex) {
    mutex.lock();
  }
  FairLock(FairMutex& mutex, std::adopt_lock_t /*held*/) REQUIRES(mutex) : mutex_(mutex) {}
  FairLock(const FairLock&) = delete;
  FairLock& operator=(const FairLock&) = delete;
  ~FairLock() GRADWIRE_THREAD_SAFETY(release_capability()) { mutex_.unlock(); }

 private:
  FairMutex& mutex_;
};

}  // namespace gradwire
