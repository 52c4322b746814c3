#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

/// Strided tensors, below torch's dispatcher.
///
/// Assumes that a TensorImpl with only its device's dispatch key is an ordinary tensor.
namespace gradwire {

/// Whether `tensor` is of a Python subclass that has `__torch_dispatch__`.
inline bool has_python_dispatch(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

/// Whether `tensor` is all zeros and has no storage, as autograd makes some gradients.
inline bool is_zero_tensor(const at::TensorBase& tensor) {
  return tensor._is_zerotensor();
}

/// A tensor over `storage`, which is large enough, on the storage's device.
inline at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides, int64_t offset = 0) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

/// A guard under which autograd records nothing and counts no versions, and new tensors are no
/// inference tensors.
struct BelowAutogradGuard {
  c10::InferenceMode ordinary{false};
  at::AutoDispatchBelowADInplaceOrView unrecorded;
};

}  // namespace gradwire
