#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace gradwire {

/// The interface by which a waiting thread receives messages itself, saving two hand-offs.
class Poller {
 public:
  virtual ~Poller() = default;

  /// Between these two, peers need not wake the I/O thread.
  virtual void begin_polling() = 0;
  virtual void end_polling() = 0;

  /// Delivers what has arrived, and tells whether there was anything.
  virtual bool poll() = 0;
};

/// The adaptive spin time for one kind of wait. Thread-safe.
///
/// Waking a thread on a core that went idle costs about 100 µs, which matters to a wait of a
/// millisecond and not to one of ten. So spins are long only while such waits keep coming.
class SpinPolicy {
 public:
  static constexpr Duration kShortSpin = std::chrono::microseconds(200);
  static constexpr Duration kLongSpin = std::chrono::milliseconds(4);

  void note_wait(Duration length);
  Duration spin_time() const;

 private:
  std::atomic<int> long_spins_left_ = 0;
};

/// The wait of a reader in the middle of a large transfer, for one turn. If it slept between the
/// sender's writes, it would cost the sender a wake-up for each.
class TransferWait {
 public:
  /// Yields the core. False when it is time to sleep instead.
  bool yield();

 private:
  Duration waited_{};
};

/// A busy-wait loop that polls before a thread goes to sleep, unless the cores are needed
/// elsewhere.
class Spinner {
 public:
  /// Under a CPU quota even an idle core costs the job, so there every spin is short.
  Spinner(Poller& poller, bool under_quota);

  /// Whether `done` became true within about `limit` from `start`.
  template <class Done>
  bool spin_until(const Done& done, TimePoint start, Duration limit) {
    Spin spin(*this, start, limit);
    while (!done()) {
      if (!spin.step()) return done();
    }
    return true;
  }

 private:
  class Spin {
   public:
    Spin(Spinner& spinner, TimePoint start, Duration limit);
    Spin(const Spin&) = delete;
    Spin& operator=(const Spin&) = delete;
    ~Spin();

    /// Polls once. False when it is time to sleep.
    bool step();

   private:
    Spinner& spinner_;
    const TimePoint start_;
    Duration limit_;
    Duration yielded_{};
    bool admitted_ = false;
    bool has_found_ = false;
    uint32_t steps_ = 0;
  };

  Poller& poller_;
  const int max_spins_;
  const Duration longest_spin_;
  std::atomic<int> spins_ = 0;
  std::atomic<TimePoint> contended_until_{};
};

}  // namespace gradwire
