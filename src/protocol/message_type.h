#pragma once

#include <cstdint>

#include "base/bytes.h"

namespace gradwire {

/// The first byte of every frame. docs/internals/protocol.md has the fields and ordering rules.
enum class MessageType : uint8_t {
  // cluster
  kPing,
  kPong,
  kClose,
  kJoin,
  kJoinAck,
  kLeave,
  kLeaveAck,
  kProbe,
  kReport,
  kStop,
  kMembers,  // only the types after this one may name a third worker
  kBarrier,
  // rpc
  kRequest,
  kReply,
  kFailure,
  kCredit,
  // rref
  kRefCounts,
  kRefCountsAck,
  kQueryCreator,
  kValueGone,
  // autograd
  kSubscribe,
  kRelease,
  kReleaseSends,
  kStartPass,
  kGradient,
  kPassDone,
  kAbortPass,
  // remote_tensor
  kInstructions,
  kInstructionReply,
  kEpochFailure,
  kTensorTransfer,
  // observe
  kQueryStatus,
  kStatus,
  kPollTrace,
  kTraceEvents,
};

inline constexpr MessageType kLastMessageType = MessageType::kTraceEvents;

/// Begins the head of a frame.
inline Writer message(MessageType type) {
  Writer out;
  out.put(type);
  return out;
}

}  // namespace gradwire
