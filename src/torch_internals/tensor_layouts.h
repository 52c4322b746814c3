#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

/// Sparse, quantized and nested tensors to and from their dense parts.
///
/// Assumes that the functions that make sparse tensors use the parts in place, and check no index.
namespace gradwire {

struct CoordinateParts {
  at::Tensor indices;
  at::Tensor values;
};
/// Also for a tensor that is not coalesced.
CoordinateParts coordinate_parts(const at::Tensor& tensor);
at::Tensor from_coordinate_parts(const CoordinateParts& parts, c10::IntArrayRef sizes,
                                 bool coalesced);

/// CSR, CSC, BSR or BSC.
bool is_compressed_layout(at::Layout layout);

struct CompressedParts {
  at::Tensor compressed_indices;
  at::Tensor plain_indices;
  at::Tensor values;
};
CompressedParts compressed_parts(const at::Tensor& tensor);
at::Tensor from_compressed_parts(const CompressedParts& parts, c10::IntArrayRef sizes,
                                 at::Layout layout);

at::Tensor empty_per_tensor_quantized(c10::IntArrayRef sizes, at::ScalarType dtype, double scale,
                                      int64_t zero_point);
at::Tensor empty_per_channel_quantized(c10::IntArrayRef sizes, at::ScalarType dtype,
                                       const at::Tensor& scales, const at::Tensor& zero_points,
                                       int64_t axis);

at::Tensor from_nested_parts(const std::vector<at::Tensor>& parts, at::ScalarType dtype);

}  // namespace gradwire
