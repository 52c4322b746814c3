#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "rref/references.h"

namespace gradwire {

/// On the owner: the tensor itself, in whichever language it was made. Waits until it exists.
/// For any other value, throws an Error that begins with `demand`.
at::Tensor local_tensor(const Reference& reference, std::string_view demand);

}  // namespace gradwire
