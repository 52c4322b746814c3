#pragma once

#include "remote_tensor/operator_traits.h"

namespace gradwire {

/// Runs an operator of which some operands are remote tensors, and replaces the arguments in
/// `stack` by its results. It is called below autograd, so the graph stays on the driver, and the
/// backward pass arrives here as operators too. See docs/internals/split.md.
///
/// It may wait for an owner, unless the operator's kind is kMetadata.
void dispatch_remote(const OperatorTraits& op, Stack& stack);

}  // namespace gradwire
