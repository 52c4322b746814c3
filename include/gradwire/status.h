#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "gradwire/options.h"

namespace gradwire {

class Worker;

/// A call that has no answer yet, or one worker's part of a backward pass that `caller` leads.
struct CallStatus {
  enum class State : uint8_t {
    /// On the caller, because the callee is not keeping up.
    kHeldBack,
    /// It has left the caller, and the callee did not report it.
    kSent,
    /// On the callee, waiting for a thread.
    kQueued,
    kRunning,
  };

  std::string caller;
  std::string callee;
  std::string function;
  State state = State::kSent;
  std::chrono::nanoseconds age = {};
  /// The caller has stopped waiting for it.
  bool timed_out = false;
};

/// What has gone between a worker and `peer` since they joined.
struct LinkStatus {
  std::string peer;
  /// Such as "shm", "tls" or "tcp"; or "connecting" or "closed".
  std::string kind;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  uint64_t messages_sent = 0;
  uint64_t messages_received = 0;
};

struct WorkerStatus {
  enum class State : uint8_t { kAlive, kSilent, kLost };

  std::string name;
  int rank = 0;
  State state = State::kAlive;
  /// Why it is not alive. Everything below is then empty.
  std::string reason = {};

  /// How many calls it has made that have no answer yet.
  uint64_t calls = 0;
  uint64_t contexts = 0;
  /// The values that it owns, and the references that it holds to anybody's.
  uint64_t values = 0;
  uint64_t references = 0;
  std::vector<LinkStatus> links = {};
};

struct Status {
  /// By rank.
  std::vector<WorkerStatus> workers;
  /// The oldest first. Each worker reports at most 1,000 that it made and 1,000 that it serves.
  std::vector<CallStatus> calls;
};

/// Asks every worker what it is doing. The answer needs none of a worker's pool threads, so it
/// comes while functions are stuck. A worker that gives none within `timeout` is listed as silent.
GRADWIRE_API Status status(const Worker& worker, Timeout timeout = std::chrono::seconds(5));

/// As tables.
GRADWIRE_API std::ostream& operator<<(std::ostream& out, const Status& status);

}  // namespace gradwire
