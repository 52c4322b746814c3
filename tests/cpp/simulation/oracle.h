#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/ids.h"

namespace gradwire::simulation {

class Actor;

/// The true history of one run, against which the workers' states are checked.
struct Oracle {
  struct CallRecord {
    int runs = 0;
    int ends = 0;
  };

  void require(bool kept, const char* invariant) {
    if (!kept && violation.empty()) violation = invariant;
  }

  /// The first invariant that was violated.
  std::string violation;

  std::vector<std::shared_ptr<Actor>> actors;  // by id
  bool dynamic = false;
  /// Whether any worker was killed, and whether any was stalled past the failure timeout.
  bool killed = false;
  bool partitioned = false;

  std::deque<CallRecord> calls;  // by ticket
  std::set<GlobalId> live_contexts;
  size_t live_values = 0;
  /// How often each kind of event occurred.
  std::map<std::string, size_t> seen;
};

}  // namespace gradwire::simulation
