#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/timeline.h"
#include "protocol/message_type.h"

/// The messages between a TraceCollector and the TraceRecorders.
namespace gradwire {

/// The identity of a frame among those between the same two workers.
struct MessageName {
  MessageType kind = MessageType::kRequest;
  /// The call's number, or the pass.
  uint64_t id = 0;
  /// The Send that a gradient is for.
  uint64_t part = 0;

  bool operator==(const MessageName&) const = default;

  /// The start of `head` that names its frame. Empty for a frame that traces do not show.
  static std::string_view prefix_of(std::string_view head);
  static MessageName from_prefix(std::string_view prefix);
};

/// A TracePoint with its time and thread. For a frame, the text is the prefix that names it.
struct TraceEvent {
  bool begins = true;
  uint32_t thread = 0;
  TimePoint time;
  TracePoint point;

  /// Whether this kind ends on the thread that it began on, and in the reverse order.
  bool nests() const { return point.kind < TracePoint::Kind::kCall; }
  bool is_frame() const { return point.kind <= TracePoint::Kind::kReceive; }

  void write(Writer& out) const;
  /// The result points into the bytes of `in`.
  static TraceEvent read(Reader& in);
};

struct TracePoll {
  enum class Step : uint8_t { kBegin, kGoOn, kEnd };

  /// Among the sender's traces.
  uint64_t trace = 0;
  Step step = Step::kGoOn;
  /// For kBegin: how many bytes of events the sender takes in all.
  uint64_t budget = 0;

  Writer encode() const;
  static TracePoll read(Reader& in);
};

/// The reply to a poll: the events since the one before. A worker that stops sends one unasked.
struct TraceBatch {
  uint64_t trace = 0;
  bool is_last = false;
  TimePoint now;
  /// How many events have found no room so far.
  uint64_t dropped = 0;
  std::string_view events;

  Writer encode() const;
  /// Checks every event. The result points into the bytes of `in`.
  static TraceBatch read(Reader& in);
};

}  // namespace gradwire
