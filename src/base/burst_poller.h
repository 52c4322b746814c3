#pragma once

#include <atomic>

#include "base/scheduler.h"
#include "base/spinner.h"

namespace gradwire {

/// Has a thread that makes calls in quick succession read the links between them. Thread-safe.
///
/// Peers do not wake the I/O thread meanwhile, so a message that comes just after a burst waits up
/// to `kCheckInterval`, unless some thread waits and so polls.
class BurstPoller {
 public:
  BurstPoller(Poller& poller, Scheduler& scheduler) : poller_(poller), scheduler_(scheduler) {}

  void note_call() {
    const TimePoint now = Clock::now();
    const bool is_soon = now - last_call_.exchange(now, std::memory_order_relaxed) < kLongestGap;
    const unsigned count = is_soon ? ++calls_in_a_row_ : calls_in_a_row_ = 0;
    if (!is_polling_) {
      if (count < kCallsInBurst || is_polling_.exchange(true)) return;
      poller_.begin_polling();
      check_later();
    }
    if (count % kCallsPerPoll == 0) poller_.poll();
  }

 private:
  static constexpr Duration kLongestGap = std::chrono::microseconds(50);
  static constexpr Duration kCheckInterval = std::chrono::microseconds(500);
  static constexpr unsigned kCallsInBurst = 16;
  static constexpr unsigned kCallsPerPoll = 16;

  void check_later() {
    scheduler_.at(Clock::now() + kCheckInterval, [this] {
      if (Clock::now() - last_call_.load() < kLongestGap) return check_later();
      is_polling_ = false;
      poller_.end_polling();
    });
  }

  Poller& poller_;
  Scheduler& scheduler_;
  std::atomic<TimePoint> last_call_{};
  std::atomic<unsigned> calls_in_a_row_ = 0;
  std::atomic<bool> is_polling_ = false;
};

}  // namespace gradwire
