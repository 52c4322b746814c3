#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/ids.h"
#include "base/scheduler.h"
#include "protocol/router.h"

namespace gradwire {

/// A heartbeat failure detector. It pings the peers whose links are quiet, and disconnects those
/// from which no byte has come for the failure timeout.
///
/// It counts silence in ticks, not in time, so that a worker that was itself stopped for a while
/// does not wake up to declare the others dead.
class FailureDetector {
 public:
  /// The running totals of the links to one peer.
  struct Counters {
    PeerId peer = 0;
    uint64_t bytes_received = 0;
    uint64_t messages_sent = 0;
  };

  /// The links that a detector watches. Must be thread-safe.
  class Links {
   public:
    virtual ~Links() = default;
    /// One for each peer that has a link. Nothing once the worker has stopped.
    virtual std::optional<std::vector<Counters>> read_counters() = 0;
    virtual void send_heartbeat(PeerId to, MessageType type) = 0;
    virtual void disconnect(PeerId peer, const std::string& reason) = 0;
  };

  /// With a `timeout` of zero it only answers pings.
  FailureDetector(Scheduler& scheduler, Router& router, Links& links, Duration timeout);

  void start();

 private:
  struct History {
    Counters last;
    int ticks_since_receive = 0;
    int ticks_since_send = 0;
  };

  void tick();

  Scheduler& scheduler_;
  Links& links_;
  const Duration timeout_;
  /// Only `tick` uses it, and each tick schedules the next.
  std::unordered_map<PeerId, History> histories_;
};

}  // namespace gradwire
