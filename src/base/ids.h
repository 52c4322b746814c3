#pragma once

#include <cstdint>

namespace gradwire {

/// One incarnation of a worker: its rank in a fixed group, its place in the order of joining in a
/// dynamic one.
using PeerId = uint32_t;

/// Names a context, a reference, a Send or a pass in the whole job: the creator above a counter.
/// Never zero, and positive as a signed number.
using GlobalId = uint64_t;

inline constexpr int kCounterBits = 43;
inline constexpr PeerId kMaxPeers = 1U << 20;

constexpr GlobalId make_id(PeerId creator, uint64_t counter) {
  return (GlobalId{creator} << kCounterBits) | counter;
}

constexpr PeerId creator_of(GlobalId id) {
  return static_cast<PeerId>(id >> kCounterBits);
}

/// The context in which a worker records calls when the program has opened none. It is never
/// released: each of its Sends lives as long as the Recvs of its message.
constexpr GlobalId implicit_context_of(PeerId creator) {
  return make_id(creator, (uint64_t{1} << kCounterBits) - 1);
}

constexpr bool is_implicit(GlobalId context) {
  return context == implicit_context_of(creator_of(context));
}

}  // namespace gradwire
