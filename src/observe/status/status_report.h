#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "base/ids.h"
#include "gradwire/status.h"

namespace gradwire {

/// One worker's reply to a status query: its counts, links and calls.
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

/// Merges the caller's and the callee's entry for each call into one row. The oldest come first.
std::vector<CallStatus> merge_calls(const std::vector<StatusReport>& reports);

}  // namespace gradwire
