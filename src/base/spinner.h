#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace gradwire {

/// Lets a thread that would otherwise wait receive messages itself, which saves two hand-offs.
class Poller {
 public:
  virtual ~Poller() = default;

  /// Between these two, peers need not wake the I/O thread.
  virtual void begin_polling() = 0;
  virtual void end_polling() = 0;

  /// Delivers what has arrived, and tells whether there was anything.
  virtual bool poll() = 0;
};

/// Polls for a short while before a thread goes to sleep, unless the cores are needed elsewhere.
class Spinner {
 public:
  explicit Spinner(Poller& poller);

  /// Whether `done` became true while spinning.
  template <class Done>
  bool spin_until(const Done& done) {
    Turn turn(*this);
    while (!done()) {
      if (!turn.step()) return false;
    }
    return true;
  }

 private:
  class Turn {
   public:
    explicit Turn(Spinner& spinner);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    /// Polls once. False when it is time to sleep.
    bool step();

   private:
    Spinner& spinner_;
    const TimePoint start_ = Clock::now();
    bool admitted_ = false;
    uint32_t steps_ = 0;
  };

  Poller& poller_;
  const int max_turns_;
  std::atomic<int> turns_ = 0;
  std::atomic<TimePoint> crowded_until_{};
};

}  // namespace gradwire
