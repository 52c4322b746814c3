#pragma once

#include <ATen/core/TensorBase.h>

namespace gradwire {

/// A key that is equal for the handles of one tensor, for as long as one of them lives.
inline void* identity_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl();
}

}  // namespace gradwire
