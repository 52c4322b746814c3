#pragma once

#include <mutex>

namespace gradwire {

/// A mutex that a thread with much to do can share fairly. With a plain one, whoever unlocks and
/// locks again has it back before a sleeping waiter is awake, however often it does so.
class FairMutex {
 public:
  void lock() {
    if (!mutex_.try_lock()) lock_behind_others();
  }
  void unlock() { mutex_.unlock(); }

  /// Lets a thread that is already waiting have its turn first.
  void lock_behind_others() {
    const std::lock_guard next_in_line(turnstile_);
    mutex_.lock();
  }

  /// For the thread that holds it.
  void let_others_in() {
    unlock();
    lock_behind_others();
  }

 private:
  std::mutex turnstile_;
  std::mutex mutex_;
};

}  // namespace gradwire
