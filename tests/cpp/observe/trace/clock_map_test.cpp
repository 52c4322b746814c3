#include "observe/trace/clock_map.h"

#include <gtest/gtest.h>

#include <random>

#include "observe/trace/message_flows.h"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr TimePoint kStart(1000h);

struct OtherClock {
  Duration ahead = {};
  double drift = 0;

  TimePoint shows(TimePoint local) const {
    return local + ahead + std::chrono::duration_cast<Duration>((local - kStart) * drift);
  }
};

/// Each way takes 20 to 30 µs. Most answers are held up for milliseconds, and some seconds' all.
ClockMap measure(OtherClock other, Duration length, unsigned seed) {
  std::mt19937 random(seed);
  const auto way = [&] { return 20us + 1ns * (random() % 10'000); };
  ClockMap map;
  for (TimePoint asked = kStart; asked < kStart + length; asked += 100ms) {
    const bool busy = random() % 3 != 0 || (asked - kStart) / 1s % 10 == 5;
    const TimePoint there = asked + way();
    map.add(asked, other.shows(there), there + way() + (busy ? 5ms : 0ms));
  }
  return map;
}

TEST(ClockMap, FollowsADriftingClockThroughSlowTrips) {
  const OtherClock other{-500h, 50e-6};  // 15 ms over the whole time
  const ClockMap map = measure(other, 300s, 1);
  TimePoint before = {};
  for (TimePoint local = kStart + 2s; local < kStart + 298s; local += 37ms) {
    const TimePoint mapped = map.to_local(other.shows(local));
    ASSERT_LT(std::chrono::abs(mapped - local), 200us);
    ASSERT_GT(mapped, before);
    before = mapped;
  }
}

TEST(ClockMap, WorkersOfOneHostGetExactlyOneClock) {
  const OtherClock far{3h};
  Recording recording{kStart};
  recording.tracks[0] = {.name = "tracer"};
  recording.tracks[1] = {.name = "near", .clock = measure({}, 5s, 1)};
  recording.tracks[2] = {.name = "far", .clock = measure(far, 5s, 2)};
  recording.tracks[3] = {.name = "also_far", .clock = measure(far, 5s, 3)};
  const MessageFlows flows(recording);
  EXPECT_EQ(flows.since_start(0, kStart + 1s), 1s);
  EXPECT_EQ(flows.since_start(1, kStart + 1s), 1s);
  const TimePoint there = far.shows(kStart + 1s);
  EXPECT_EQ(flows.since_start(2, there), flows.since_start(3, there));
  EXPECT_LE(std::chrono::abs(flows.since_start(2, there) - 1s), flows.clock_error(2));
  EXPECT_LT(flows.clock_error(2), 30us);
}

}  // namespace
}  // namespace gradwire
