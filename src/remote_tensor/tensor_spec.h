#pragma once

#include <ATen/core/Tensor.h>

#include "base/bytes.h"

namespace gradwire {

/// The metadata of a strided tensor: all that it is besides its storage.
struct TensorSpec {
  at::ScalarType dtype = at::kByte;
  at::DimVector sizes = {};
  at::DimVector strides = {};
  int64_t offset = 0;
  bool conj = false;
  bool neg = false;

  static TensorSpec of(const at::Tensor& tensor);
  static TensorSpec of_bytes(size_t count);

  /// Writes the spec of `tensor`. A signature leaves the offset out.
  static void write(const at::Tensor& tensor, Writer& out, bool with_offset = true);
  static TensorSpec read(Reader& in);

  size_t storage_bytes() const;
  /// Throws Error unless the tensor lies within `storage`.
  at::Tensor view_of(c10::Storage storage) const;

  bool operator==(const TensorSpec&) const = default;
};

/// Whether a TensorSpec describes `tensor`: it is dense, on that type of device, and has a storage.
bool has_spec(const at::Tensor& tensor, c10::DeviceType type = c10::kCPU);

/// All of a storage, as a tensor of bytes.
at::Tensor bytes_of(const c10::Storage& storage);

}  // namespace gradwire
