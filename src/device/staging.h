#pragma once

#include <ATen/core/Tensor.h>

#include "transport/blob_source.h"

/// Bytes between an accelerator and a link. They pass through two pinned buffers in turn, so that
/// the device fills or drains one while this thread works on the other.
namespace gradwire {

/// A BlobSource over the elements of an outgoing tensor on an accelerator.
class DeviceSource final : public BlobSource {
 public:
  /// `size` bytes from the first element of `tensor`.
  DeviceSource(const at::Tensor& tensor, size_t size, DeviceId destination);

  /// Goes on with a copy that this thread's stream makes, so that the tensor may change.
  void detach();

  const c10::Storage& storage() const { return bytes_.storage(); }

  void read(const Take& take) override;
  Blob snapshot() override;
  DeviceId device() const override;
  DeviceId destination() const override { return destination_; }

 private:
  at::Tensor bytes_;
  const DeviceId destination_;
};

/// An AllocateOnDevice.
Blob allocate_on_device(DeviceId device, size_t size);

/// A copy of a tensor on the CPU, with its strides if it is dense. As `place_on_device`, this does
/// not wait for the streams that compute.
at::Tensor copy_to_device(const at::Tensor& tensor, c10::Device device);

/// A tensor on `device` with the bytes of `blob`, which is in host memory or from
/// `allocate_on_device`. The copy has ended, so any stream may read it. Its memory is kept for this
/// thread's stream and the default stream.
at::Tensor place_on_device(Blob blob, c10::Device device, at::ScalarType dtype,
                           c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace gradwire
