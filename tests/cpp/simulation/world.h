#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>

#include "base/scheduler.h"

namespace gradwire::simulation {

/// A virtual clock and a queue of events, on one thread. The seed decides everything.
class World {
 public:
  explicit World(uint64_t seed) : random_(seed) {}

  size_t below(size_t bound) { return random_() % bound; }
  bool one_in(size_t odds) { return below(odds) == 0; }
  Duration up_to(Duration longest) { return Duration(below(longest.count()) + 1); }
  /// From a microsecond to some milliseconds, with every order of magnitude as likely.
  Duration delay() { return up_to(std::chrono::microseconds(1 << below(14))); }

  TimePoint now() const { return now_; }
  /// Events of the same moment keep their order.
  void at(TimePoint when, Job job) { events_.emplace(std::max(when, now_), std::move(job)); }
  void after(Duration wait, Job job) { at(now_ + wait, std::move(job)); }

  /// Whether `done` became true within `limit`. An event may call this too.
  bool run_until(const std::function<bool()>& done, Duration limit) {
    const TimePoint deadline = deadline_after(now_, limit);
    while (!done()) {
      if (events_.empty() || events_.begin()->first > deadline) {
        now_ = std::max(now_, deadline);
        return false;
      }
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
    }
    return true;
  }
  void run_for(Duration span) {
    run_until([] { return false; }, span);
  }

 private:
  std::mt19937_64 random_;
  TimePoint now_;
  std::multimap<TimePoint, Job> events_;
};

}  // namespace gradwire::simulation
