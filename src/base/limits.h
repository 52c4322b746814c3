#pragma once

#include <cstddef>
#include <cstdint>

/// Bounds on messages, calls and names. docs/reference/guarantees.md lists those that users meet.
namespace gradwire::limits {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kGiB = 1024 * kMiB;

inline constexpr size_t kMessageBytes = 64 * kGiB;
/// The part of a message that describes its tensors, references and gradients.
inline constexpr size_t kHeadBytes = 256 * kMiB;
inline constexpr size_t kTensors = size_t{1} << 18;
/// A sparse or quantized tensor takes up to three, and the opaque bytes one.
inline constexpr size_t kBlobs = 3 * kTensors + 1;
inline constexpr size_t kTensorDimensions = 64;
inline constexpr size_t kNesting = 64;
inline constexpr size_t kCallsInFlight = 1'000'000;
/// Bytes of requests that may wait for one slow peer.
inline constexpr size_t kHeldBackBytes = 2 * kGiB;
/// Bytes of messages that may wait, as copies, for an accelerator to compute them.
inline constexpr size_t kDeviceSendQueueBytes = 256 * kMiB;
/// The threads of a worker's pool: this many, or `kThreadsPerSlot` for each slot if that is more.
inline constexpr size_t kPoolThreads = 1024;
inline constexpr size_t kThreadsPerSlot = 16;
inline constexpr size_t kPendingHandshakes = 128;
/// A worker's extra connections for large tensors, in both directions.
inline constexpr size_t kStripes = 128;
inline constexpr size_t kNameLength = 127;

}  // namespace gradwire::limits
