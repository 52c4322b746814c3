#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

/// A shortcut around `__torch_dispatch__`, whose conversions to Python and back cost more than most
/// of what a driver does for an operator.
namespace gradwire {

/// Runs an operator on `stack`, which holds just its arguments, and leaves the results there. False
/// if it leaves the operator to `__torch_dispatch__`. The GIL may or may not be held.
using Shortcut = bool (*)(const void* context, std::vector<c10::IValue>& stack);

/// From now on, offers each call of `op` that has a tensor subclass and no dispatch mode to
/// `shortcut`, with the dispatch keys excluded that `__torch_dispatch__` has excluded.
///
/// Assumes that this may run while other threads call `op`: it changes one pointer in their table.
void add_shortcut(const c10::OperatorHandle& op, Shortcut shortcut, const void* context);

}  // namespace gradwire
