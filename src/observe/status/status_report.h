#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "base/ids.h"
#include "gradwire/status.h"

namespace gradwire {

/// What one worker says of itself.
struct StatusReport {
  struct Entry {
    /// These two name a call in the whole job. A backward pass has the number 0.
    PeerId caller = 0;
    uint64_t number = 0;
    CallStatus call;
  };

  /// Only its counts and its links travel.
  WorkerStatus worker;
  std::vector<Entry> made;
  std::vector<Entry> served;

  void write(Writer& out) const;
  static StatusReport read(Reader& in);
};

/// Makes one row of what a call's two ends say of it. The oldest come first.
std::vector<CallStatus> merge_calls(const std::vector<StatusReport>& reports);

}  // namespace gradwire
