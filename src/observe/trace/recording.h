#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "cluster/member.h"
#include "observe/trace/clock_map.h"

namespace gradwire {

/// The events and clock samples of one worker in a trace.
struct Track {
  std::string name;
  int32_t rank = 0;
  /// Each is a run of TraceEvents.
  std::vector<std::string> batches = {};
  ClockMap clock = {};
  /// The time of its latest batch, on its own clock.
  TimePoint last_batch_time = {};
  uint64_t dropped = 0;
  /// Why its last events are missing, if they are.
  std::string cut_off = {};
};

struct Recording {
  TimePoint start;
  std::map<PeerId, Track> tracks = {};
};

}  // namespace gradwire
