#pragma once

#include "remote_tensor/operator_traits.h"
#include "remote_tensor/placement.h"

namespace gradwire {

Operands operands_of(const OperatorTraits& op, const Stack& arguments);

/// Asks `owner` once, for an operator that is not torch's own.
bool has_operator(InstructionStream& owner, const OperatorTraits& op);

/// Has `owner` run `op`, and returns its results. Every remote tensor in `arguments` must be there,
/// and so must every written one. A result that is an argument is left as None.
///
/// It does not wait if the results' metadata is known from an earlier run with the same signature.
/// The first run waits, so an error in shapes or dtypes is raised by the operator that has it.
Stack run_on_owner(InstructionStream& owner, const OperatorTraits& op, const Stack& arguments);

}  // namespace gradwire
