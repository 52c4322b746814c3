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

/// What really happened in one run, to hold against what the workers believe.
struct Oracle {
  struct CallRecord {
    int runs = 0;
    int ends = 0;
  };

  void require(bool kept, const char* invariant) {
    if (!kept && violation.empty()) violation = invariant;
  }

  /// The first promise that was not kept.
  std::string violation;

  std::vector<std::shared_ptr<Actor>> actors;  // by id
  bool dynamic = false;
  /// Whether any worker was killed, and whether any was stalled past the failure timeout.
  bool killed = false;
  bool partitioned = false;

  std::deque<CallRecord> calls;  // by ticket
  std::set<GlobalId> live_contexts;
  size_t live_values = 0;
  /// How often each kind of thing came to pass.
  std::map<std::string, size_t> seen;
};

}  // namespace gradwire::simulation
