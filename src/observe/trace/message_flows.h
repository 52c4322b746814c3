#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "observe/trace/recording.h"
#include "observe/trace/trace_messages.h"

namespace gradwire {

/// An index of a recording's messages, which joins each send to its receipt on one clock.
class MessageFlows {
 public:
  /// One message's times since the start of the trace. Those that were not recorded are empty.
  struct MessageFlow {
    uint64_t number = 0;
    std::optional<Duration> sent = std::nullopt;
    std::optional<Duration> arrived = std::nullopt;
    /// When the work began that it asked for. If it asked for none, when it arrived.
    std::optional<Duration> handled = std::nullopt;
    /// For a request.
    std::string_view function = {};

    /// The number of its arrow, or 0. Clocks that are wrong by more than it took leave it none.
    uint64_t arrow() const { return sent && handled && *sent < *handled ? number : 0; }
  };

  /// Points into `recording`.
  explicit MessageFlows(const Recording& recording);

  /// An empty one if there is none.
  const MessageFlow& find(PeerId from, PeerId to, MessageName name) const;

  /// A time of `worker`'s clock, counted from the start of the trace.
  Duration since_start(PeerId worker, TimePoint time) const;
  /// By how much that may be wrong, against the clock of the worker that writes the trace.
  Duration clock_error(PeerId worker) const { return clocks_.at(worker)->uncertainty() / 2; }

  /// In the order of their recording.
  void for_each_event(PeerId worker,
                      const std::function<void(const TraceEvent&, Duration)>& visit) const;

 private:
  struct Key {
    PeerId from;
    PeerId to;
    MessageName name;

    bool operator==(const Key&) const = default;
  };
  struct Hash {
    size_t operator()(const Key& key) const;
  };

  void choose_clocks();
  void note(PeerId worker, const TracePoint& point, Duration time);
  MessageFlow& at(PeerId from, PeerId to, MessageName name);

  const Recording& recording_;
  const ClockMap own_clock_ = {};
  const MessageFlow unknown_ = {};
  std::map<PeerId, const ClockMap*> clocks_;
  std::unordered_map<Key, MessageFlow, Hash> flows_;
};

}  // namespace gradwire
