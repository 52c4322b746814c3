#pragma once

#include "remote_tensor/operator_traits.h"

namespace gradwire {

/// Runs `op` on an accelerator's tensors. A driver takes every remote tensor for a CPU's, and so
/// chooses some operators that only a CPU has. Attention is then computed from its formula on
/// `device`, and any other on copies on the host. Needs a KernelsOnlyGuard.
void call_on_accelerator(const OperatorTraits& op, Stack& stack, c10::Device device);

}  // namespace gradwire
