#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/limits.h"
#include "transport/ucx/fabric.h"

/// The control messages of UCX, which travel in the heads of frames on the authenticated link.
/// docs/internals/protocol.md has the order.
namespace gradwire::ucx {

/// Blobs travel in pieces, so that copying one overlaps sending another, and a stall shows.
inline constexpr size_t kPieceBytes = 2 * limits::kMiB;

struct Hello {
  std::string machine;  // Fabric::machine
};

struct Offer {
  std::string address;
};

/// The notice that the peer's probe has arrived.
struct Ready {};

struct Decline {
  std::string reason;
};

/// A blob that travels by UCX.
struct Part {
  uint32_t index = 0;  // among the frame's blobs
  uint64_t size = 0;
  DeviceId destination = kHostMemory;
};

/// The notice that a frame's pieces are coming. They are numbered from `transfer` on.
struct Announce {
  uint64_t transfer = 0;
  std::vector<Part> parts;

  uint64_t pieces() const;
};

/// A frame without the blobs that travel by UCX.
struct FrameRemainder {
  uint64_t transfer = 0;
  std::string_view head;
};

/// The notice that the sender has seen every piece leave intact.
struct Sent {
  uint64_t transfer = 0;
};

using Message = std::variant<Hello, Offer, Ready, Decline, Announce, FrameRemainder, Sent>;

/// The first byte of these heads, and of no other.
inline constexpr char kControlPrefix = '\xff';
/// What a FrameRemainder adds to a head.
inline constexpr size_t kRemainderBytes = 2 + sizeof(uint64_t);

std::string encode(const Message& message);
/// Throws ProtocolError. A FrameRemainder points into `head`.
Message decode(std::string_view head);

}  // namespace gradwire::ucx
