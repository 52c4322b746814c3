#include "observe/trace/clock_map.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gradwire {
namespace {

constexpr size_t kMostTrips = 256;

}  // namespace

void ClockMap::add(TimePoint asked, TimePoint remote, TimePoint answered) {
  if (!trips_.empty() && remote <= trips_.back().remote) return;
  const Trip trip{asked, remote, answered};
  fastest_ = trips_.empty() ? trip.length() : std::min(fastest_, trip.length());
  keep(trip);
  while (trips_.size() > kMostTrips) {
    window_ *= 2;
    for (const Trip& each : std::exchange(trips_, {})) keep(each);
  }
  guess();
}

void ClockMap::keep(const Trip& trip) {
  const auto window_of = [&](const Trip& each) { return each.asked.time_since_epoch() / window_; };
  if (trips_.empty() || window_of(trips_.back()) != window_of(trip)) {
    trips_.push_back(trip);
  } else if (trip.length() < trips_.back().length()) {
    trips_.back() = trip;
  }
}

/// A fast trip is taken to be as long each way. A slow one was held up on one of its ways, so it
/// moves the clocks' difference only as far as it must.
void ClockMap::guess() {
  const auto is_fast = [&](const Trip& trip) { return trip.length() <= 2 * fastest_; };
  const auto middle = [](const Trip& trip) { return trip.asked + trip.length() / 2; };
  const Trip& first_fast = *std::ranges::find_if(trips_, is_fast);
  Duration ahead = first_fast.remote - middle(first_fast);
  for (Trip& trip : trips_) {
    trip.local =
        is_fast(trip) ? middle(trip) : std::clamp(trip.remote - ahead, trip.asked, trip.answered);
    ahead = trip.remote - trip.local;
  }
}

TimePoint ClockMap::to_local(TimePoint remote) const {
  if (trips_.empty()) return remote;
  const auto after = std::ranges::upper_bound(trips_, remote, {}, &Trip::remote);
  if (after == trips_.begin()) return after->local - (after->remote - remote);
  const Trip& before = *std::prev(after);
  if (after == trips_.end()) return before.local + (remote - before.remote);
  const double fraction = std::chrono::duration<double>(remote - before.remote) /
                          std::chrono::duration<double>(after->remote - before.remote);
  return before.local +
         std::chrono::duration_cast<Duration>((after->local - before.local) * fraction);
}

bool ClockMap::agrees_with(const ClockMap& other) const {
  return std::ranges::all_of(trips_, [&](const Trip& trip) {
    const TimePoint local = other.to_local(trip.remote);
    return local >= trip.asked - other.fastest_ && local <= trip.answered + other.fastest_;
  });
}

}  // namespace gradwire
