#pragma once

#include "wire/tensors.h"

/// Strided tensors, of which all other kinds are made.
namespace gradwire {

void write_shape(c10::IntArrayRef shape, Writer& out);
at::DimVector read_shape(Reader& in);
at::ScalarType read_dtype(Reader& in);

/// Throws what `write_dense` would.
void check_dense(const at::Tensor& tensor);
void write_dense(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs,
                 DeviceId destination = kHostMemory);
at::Tensor read_dense(Reader& in, IncomingBlobs& blobs, c10::Device device = at::kCPU);

}  // namespace gradwire
