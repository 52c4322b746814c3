#include "kernels.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_coalesced_native.h>
#include <ATen/ops/_empty_affine_quantized_native.h>
#include <ATen/ops/_indices_native.h>
#include <ATen/ops/_nnz_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/_values_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/ccol_indices_native.h>
#include <ATen/ops/col_indices_native.h>
#include <ATen/ops/crow_indices_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_quantized_native.h>
#include <ATen/ops/is_coalesced_native.h>
#include <ATen/ops/q_scale_native.h>
#include <ATen/ops/q_zero_point_native.h>
#include <ATen/ops/qscheme_native.h>
#include <ATen/ops/row_indices_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/values_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "memory.h"
#include "queue.h"

namespace fake {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value());
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(device.value());
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature of resize_
const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  if (sizes != self.sizes()) impl.set_sizes_contiguous(sizes);
  if (format) impl.empty_tensor_restride(*format);
  const c10::Storage& storage = self.storage();
  const size_t needed = (self.storage_offset() + self.numel()) * self.element_size();
  if (self.numel() == 0 || !self.is_contiguous() || needed <= storage.nbytes()) return self;
  const c10::DeviceGuard guard(self.device());
  c10::DataPtr larger = device_allocator().allocate(needed);
  if (storage.nbytes() > 0) {
    device_allocator().copy_data(larger.get(), storage.data(), storage.nbytes());
  }
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "the storage is on another device");
  TORCH_CHECK(at::detail::computeStorageNbytes(sizes, strides, self.element_size(), offset) <=
                  storage.nbytes(),
              "the storage is too small");
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return self;
}

/// As on CUDA: only pinned memory spares the host its wait, and a copy between two devices comes
/// after, and before, the work of the current streams of both.
at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (self.numel() == 0) return self;
  throw_if_faulted();
  self.storage().mutable_data();  // as a kernel does that is about to write
  Queue& queue = Queue::of(current_stream(source.is_cpu() ? self.device() : source.device()));
  Queue& other = self.is_cpu() ? queue : Queue::of(current_stream(self.device()));
  queue.push_wait(other.end());
  queue.push([to = host_alias(self), from = host_alias(source)] { to.copy_(from); });
  other.push_wait(queue.end());
  const at::Tensor& host = self.is_cpu() ? self : source;
  if (host.is_cpu() && !(non_blocking && is_pinned(host.const_data_ptr()))) {
    queue.wait_for(queue.end().count);
  }
  return self;
}

void record_stream(at::Tensor& self, at::Stream stream) {
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

torch::Library& library_for(c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

}  // namespace

at::Tensor host_alias(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(storage.nbytes()),
                   c10::DataPtr(storage.data_ptr().get(), c10::kCPU)),
      c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(c10::toUnderlying(tensor.scalar_type())));
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void register_memory_kernels() {
  static torch::Library& dense = library_for(c10::DispatchKey::PrivateUse1);
  dense.impl("empty.memory_format", empty);
  dense.impl("empty_strided", empty_strided);
  dense.impl("resize_", resize);
  dense.impl("set_.source_Storage_storage_offset", set_storage);
  dense.impl("set_.source_Tensor", at::native::set_tensor_);
  dense.impl("copy_", copy);
  dense.impl("record_stream", record_stream);
  dense.impl("as_strided", at::native::as_strided_tensorimpl);
  dense.impl("view", at::native::view);
  dense.impl("_reshape_alias", at::native::_reshape_alias);
  dense.impl("unfold", at::native::unfold);
  dense.impl("view_as_real", at::native::view_as_real);
  dense.impl("view_as_complex", at::native::view_as_complex);

  // Enough to put the other layouts together and take them apart.
  static torch::Library& sparse = library_for(c10::DispatchKey::SparsePrivateUse1);
  sparse.impl("_sparse_coo_tensor_with_dims_and_tensors",
              at::native::new_with_dims_and_tensor_sparse_symint);
  sparse.impl("_indices", at::native::_indices_sparse);
  sparse.impl("_values", at::native::_values_sparse);
  sparse.impl("_nnz", at::native::_nnz_sparse);
  sparse.impl("is_coalesced", at::native::is_coalesced_sparse);
  sparse.impl("_coalesced_", at::native::_coalesced_sparse_);

  static torch::Library& compressed = library_for(c10::DispatchKey::SparseCsrPrivateUse1);
  compressed.impl("crow_indices", at::native::crow_indices_sparse_csr);
  compressed.impl("col_indices", at::native::col_indices_sparse_csr);
  compressed.impl("ccol_indices", at::native::ccol_indices_sparse_csr);
  compressed.impl("row_indices", at::native::row_indices_sparse_csr);
  compressed.impl("values", at::native::values_sparse_csr);

  static torch::Library& nested = library_for(c10::DispatchKey::NestedTensorPrivateUse1);
  nested.impl("_to_copy", at::native::_to_copy_nested);
  nested.impl("empty_like", at::native::empty_like_nested);

  static torch::Library& quantized = library_for(c10::DispatchKey::QuantizedPrivateUse1);
  quantized.impl("empty_quantized", at::native::empty_quantized);
  quantized.impl("_empty_affine_quantized", at::native::empty_affine_quantized);
  quantized.impl("qscheme", at::native::qscheme_quant);
  quantized.impl("q_scale", at::native::q_scale_quant);
  quantized.impl("q_zero_point", at::native::q_zero_point_quant);
  quantized.impl("copy_", copy);
}

}  // namespace fake
