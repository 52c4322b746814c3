#pragma once

#include <cstdint>

#include "base/bytes.h"

namespace gradwire {

/// The first byte of every frame. docs/internals/protocol.md has the fields and ordering rules.
enum class Kind : uint8_t {
  // cluster
  kPing,
  kPong,
  kGoodbye,
  kJoin,
  kWelcome,
  kLeave,
  kFarewell,
  kProbe,
  kReport,
  kStop,
  kMembers,  // only the kinds after this one may name a third worker
  kBarrier,
  // rpc
  kRequest,
  kReply,
  kFailure,
  kCredit,
  // rref
  kShares,
  kSharesNoted,
  kAskCreator,
  kValueGone,
  // autograd
  kSubscribe,
  kRelease,
  kStartPass,
  kGradient,
  kPassDone,
  kAbortPass,
  // observe
  kAskStatus,
  kStatus,
  kPollTrace,
  kTraceEvents,
};

inline constexpr Kind kLastKind = Kind::kTraceEvents;

/// Begins the head of a frame.
inline Writer message(Kind kind) {
  Writer out;
  out.put(kind);
  return out;
}

}  // namespace gradwire
