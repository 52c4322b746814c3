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

}  // namespace gradwire
