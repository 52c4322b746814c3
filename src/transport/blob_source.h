#pragma once

#include <algorithm>
#include <functional>
#include <string_view>

#include "transport/blob.h"

namespace gradwire {

/// A reader for an outgoing blob that lies in an accelerator's memory. The work that produced its
/// bytes has ended. For the thread that calls Link::send, until that returns.
///
/// Its methods wait for the device, never for a peer, and throw if the device fails.
class BlobSource {
 public:
  using Take = std::function<void(std::string_view piece)>;

  virtual ~BlobSource() = default;

  /// Hands over all the bytes, in order. A piece is host memory, valid until `take` returns, and
  /// the next one is being copied meanwhile.
  virtual void read(const Take& take) = 0;

  /// For a link that reads device memory itself, later: a finished copy on the same device.
  virtual Blob snapshot() = 0;

  virtual DeviceId device() const = 0;
  /// Where the receiver wants the bytes. A link may deliver them there, or in host memory.
  virtual DeviceId destination() const = 0;
};

/// Memory on `device` that nothing else reads or writes any more. Throws if there is none.
using AllocateOnDevice = Blob (*)(DeviceId device, size_t size);

/// Copies an outgoing blob to host memory. `source` is null for one that lies there already.
inline void copy_blob(std::string_view blob, BlobSource* source, char* into) {
  // Not std::ranges::copy, which g++ 12 does byte by byte, ten times slower.
  const auto append = [&](std::string_view piece) { into += piece.copy(into, piece.size()); };
  source == nullptr ? append(blob) : source->read(append);
}

}  // namespace gradwire
