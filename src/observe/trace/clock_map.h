#pragma once

#include <chrono>
#include <vector>

#include "base/clock.h"

namespace gradwire {

/// A map from another worker's clock to this one's, estimated from round trips. The fastest trip of
/// each second counts, so the map follows drift. With no trips it is the identity.
class ClockMap {
 public:
  /// The other clock showed `remote` between `asked` and `answered`. Trips must not overlap.
  void add(TimePoint asked, TimePoint remote, TimePoint answered);

  /// Never turns a later time into an earlier one.
  TimePoint to_local(TimePoint remote) const;

  /// Whether `other` explains these trips as well as it can know. Workers of one host have one
  /// clock, and must have one map too: their messages are faster than two maps would agree.
  bool agrees_with(const ClockMap& other) const;

  /// The fastest round trip, which is twice the most that the map is wrong by there.
  Duration uncertainty() const { return fastest_; }

 private:
  struct Trip {
    TimePoint asked;
    TimePoint remote;
    TimePoint answered;
    /// The best guess at `remote` on this worker's clock.
    TimePoint local = {};

    Duration length() const { return answered - asked; }
  };

  void keep(const Trip& trip);
  void guess();

  std::vector<Trip> trips_;
  Duration window_ = std::chrono::seconds(1);
  Duration fastest_ = Duration::zero();
};

}  // namespace gradwire
