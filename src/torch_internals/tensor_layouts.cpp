#include "torch_internals/tensor_layouts.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/ops/_empty_affine_quantized.h>
#include <ATen/ops/_empty_per_channel_affine_quantized.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

namespace gradwire {

CoordinateParts coordinate_parts(const at::Tensor& tensor) {
  return {tensor._indices(), tensor._values()};
}

at::Tensor from_coordinate_parts(const CoordinateParts& parts, c10::IntArrayRef sizes,
                                 bool coalesced) {
  return at::_sparse_coo_tensor_unsafe(parts.indices, parts.values, sizes,
                                       parts.values.options().layout(at::kSparse), coalesced);
}

bool is_compressed_layout(at::Layout layout) {
  return at::sparse_csr::is_sparse_compressed(layout);
}

CompressedParts compressed_parts(const at::Tensor& tensor) {
  const at::SparseCsrTensorImpl& parts = *at::sparse_csr::get_sparse_csr_impl(tensor);
  return {parts.compressed_indices(), parts.plain_indices(), parts.values()};
}

at::Tensor from_compressed_parts(const CompressedParts& parts, c10::IntArrayRef sizes,
                                 at::Layout layout) {
  return at::_sparse_compressed_tensor_unsafe(parts.compressed_indices, parts.plain_indices,
                                              parts.values, sizes,
                                              parts.values.options().layout(layout));
}

at::Tensor empty_per_tensor_quantized(c10::IntArrayRef sizes, at::ScalarType dtype, double scale,
                                      int64_t zero_point) {
  return at::_empty_affine_quantized(sizes, at::dtype(dtype), scale, zero_point);
}

at::Tensor empty_per_channel_quantized(c10::IntArrayRef sizes, at::ScalarType dtype,
                                       const at::Tensor& scales, const at::Tensor& zero_points,
                                       int64_t axis) {
  return at::_empty_per_channel_affine_quantized(sizes, scales, zero_points, axis,
                                                 at::dtype(dtype));
}

at::Tensor from_nested_parts(const std::vector<at::Tensor>& parts, at::ScalarType dtype) {
  return at::_nested_tensor_from_tensor_list(parts, dtype);
}

}  // namespace gradwire
