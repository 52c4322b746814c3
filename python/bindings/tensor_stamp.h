#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <tuple>

namespace gradwire::python {

/// Three values that show a change to a tensor: its version; a hash of its dtype, shape
/// and strides; and a hash of its bytes, for writes that the version misses, as through `.data`.
/// The last covers 8 KiB, evenly spread, and only for a dense CPU tensor.
std::tuple<uint32_t, uint64_t, uint64_t> stamp_of(const at::Tensor& tensor);

}  // namespace gradwire::python
