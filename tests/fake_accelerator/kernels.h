#pragma once

#include <ATen/core/Tensor.h>

namespace fake {

/// A CPU tensor over the same memory. It does not keep that memory from being reused.
at::Tensor host_alias(const at::Tensor& tensor);

/// Allocation, views and copies.
void register_memory_kernels();
/// Every other operator: its CPU kernel, queued on the current stream.
void register_fallback();

}  // namespace fake
