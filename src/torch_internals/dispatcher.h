#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <string>

/// What a tensor subclass without memory needs from torch's dispatcher and storages.
namespace gradwire {

/// A guard under which operators go straight to their kernels, past autograd, autocast and
/// `__torch_dispatch__`. Assumes that the kernels of views never touch the data.
class KernelsOnlyGuard {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::python_ks |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

/// Makes every access to the data of `storage` throw an error with this text.
inline void forbid_data_access(c10::StorageImpl& storage, std::string message) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

/// Null for an undefined tensor, and for one without a storage, such as a sparse one.
inline c10::StorageImpl* storage_impl_of(const at::TensorBase& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

/// Changes the metadata of `tensor` in place. Checks no bounds.
inline void set_strided(const at::TensorBase& tensor, at::IntArrayRef sizes,
                        at::IntArrayRef strides, int64_t offset) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

inline void set_conj_and_neg(const at::TensorBase& tensor, bool conj, bool neg) {
  if (conj) tensor._set_conj(true);
  if (neg) tensor._set_neg(true);
}

/// Gives `tensor` another storage. Its metadata, autograd state and Python object stay.
inline void replace_storage(const at::TensorBase& tensor, c10::Storage storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
}

/// The bytes of storage that a tensor needs. Throws if that overflows.
inline size_t storage_bytes_for(at::IntArrayRef sizes, at::IntArrayRef strides,
                                at::ScalarType dtype, int64_t offset) {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset);
}

/// Whether `tensor` stands for a Python number, which counts less in type promotion.
inline bool is_wrapped_number(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

inline at::Tensor wrap_number(const at::Scalar& number) {
  return at::native::wrapped_scalar_tensor(number);
}

/// The list of an IValue, whatever the type of its elements.
using AnyList = c10::impl::GenericList;

}  // namespace gradwire
