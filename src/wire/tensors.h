#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "device/device_map.h"
#include "device/staging.h"
#include "transport/blob.h"

/// Tensors to and from bytes: a description in a frame's head, and the elements in its blobs.
/// Autograd state is not part of it.
namespace gradwire {

/// The blobs of an outgoing frame, with the tensors that they point into.
struct OutgoingBlobs {
  std::vector<std::string_view> views;
  std::vector<at::Tensor> temporaries;
  /// As in FrameView. Both are empty unless some blob is on an accelerator.
  std::vector<BlobSource*> sources;
  std::vector<std::unique_ptr<DeviceSource>> on_devices;
};

/// Adds views of `tensor`'s own memory where its elements lie densely, else of a copy.
/// `devices` says where it arrives. Throws Error for what cannot be sent.
void write_tensor(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs,
                  const DeviceMap& devices = {});

/// For a tensor that is written later, when an error would reach nobody.
void check_sendable(const at::Tensor& tensor);

/// A cursor over the blobs of a received frame.
class IncomingBlobs {
 public:
  explicit IncomingBlobs(std::vector<Blob> blobs) : blobs_(std::move(blobs)) {}

  /// In host memory.
  Blob take() {
    Blob blob = take_anywhere();
    if (blob.device() != kHostMemory) throw ProtocolError("a part is on an accelerator");
    return blob;
  }

  Blob take_anywhere() {
    if (next_ == blobs_.size()) throw ProtocolError("a part is missing");
    return std::move(blobs_[next_++]);
  }

 private:
  std::vector<Blob> blobs_;
  size_t next_ = 0;
};

/// An ordinary, resizable tensor that uses its blobs in place, or that `place_on_device` has made.
/// Throws at a bad description.
at::Tensor read_tensor(Reader& in, IncomingBlobs& blobs);

}  // namespace gradwire
