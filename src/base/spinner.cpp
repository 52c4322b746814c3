#include "base/spinner.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr int kLongSpinsPerGain = 3;
constexpr uint32_t kStepsPerYield = 32;

// A yield takes under a microsecond unless another thread runs. Once others have had this much of
// the core they evidently want it, and the spin is cut short.
constexpr Duration kYieldThatSwitched = 5us;
constexpr Duration kMostYielded = 200us;

// A yield this long means that the core went to a thread that computes. A spinner then hears of
// its message a time slice late, whereas a sleeper is woken at once.
constexpr Duration kLongYield = 1ms;
constexpr int kBackoffPerLongYield = 8;

constexpr Duration kLongestTransferWait = 200us;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void SpinPolicy::note_wait(Duration length) {
  if (length <= kShortSpin) return;
  const int left = long_spins_left_.load(std::memory_order_relaxed);
  long_spins_left_.store(length <= kLongSpin ? kLongSpinsPerGain : std::max(left - 1, 0),
                         std::memory_order_relaxed);
}

Duration SpinPolicy::spin_time() const {
  return long_spins_left_.load(std::memory_order_relaxed) > 0 ? kLongSpin : kShortSpin;
}

bool TransferWait::yield() {
  if (waited_ >= kLongestTransferWait) return false;
  const TimePoint start = Clock::now();
  std::this_thread::yield();
  waited_ += Clock::now() - start;
  return true;
}

Spinner::Spinner(Poller& poller, bool under_quota)
    : poller_(poller),
      max_spins_(std::max(2, static_cast<int>(std::thread::hardware_concurrency() / 4))),
      longest_spin_(under_quota ? SpinPolicy::kShortSpin : SpinPolicy::kLongSpin) {}

Spinner::Spin::Spin(Spinner& spinner, TimePoint start, Duration limit)
    : spinner_(spinner), start_(start), limit_(std::min(limit, spinner.longest_spin_)) {
  admitted_ = ++spinner_.spins_ <= spinner_.max_spins_ &&
              start_ >= spinner_.contended_until_.load(std::memory_order_relaxed);
  if (admitted_) spinner_.poller_.begin_polling();
}

Spinner::Spin::~Spin() {
  if (admitted_) spinner_.poller_.end_polling();
  --spinner_.spins_;
}

bool Spinner::Spin::step() {
  if (!admitted_) return false;
  // A poll that finds something may take as long as thousands that do not. If the next does too,
  // another thread may be reading a long transfer, and need this core.
  const bool found_before = std::exchange(has_found_, spinner_.poller_.poll());
  if (has_found_ && !found_before) return Clock::now() - start_ <= limit_;
  relax();
  if (!has_found_ && ++steps_ % kStepsPerYield != 0) return true;

  const TimePoint before = Clock::now();
  if (before - start_ > limit_) return false;
  std::this_thread::yield();
  const TimePoint after = Clock::now();
  if (after - before > kYieldThatSwitched) yielded_ += after - before;
  if (yielded_ > kMostYielded) limit_ = std::min(limit_, SpinPolicy::kShortSpin);
  if (after - before > kLongYield) {
    const Duration backoff = std::min<Duration>(kBackoffPerLongYield * (after - before), 50ms);
    spinner_.contended_until_.store(after + backoff, std::memory_order_relaxed);
  }
  return true;
}

}  // namespace gradwire
