#pragma once

#include <chrono>

namespace gradwire {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using TimePoint = Clock::time_point;

inline constexpr TimePoint kNever = TimePoint::max();

/// A timeout of zero means none, as in PyTorch.
inline TimePoint deadline_after(TimePoint now, Duration timeout) {
  return timeout <= Duration::zero() || timeout >= kNever - now ? kNever : now + timeout;
}

inline long long to_milliseconds(Duration duration) {
  return std::chrono::round<std::chrono::milliseconds>(duration).count();
}

}  // namespace gradwire
