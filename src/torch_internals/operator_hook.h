#pragma once

#include <ATen/core/function_schema.h>

#include <vector>

namespace gradwire {

/// A scoped callback for those operators of this thread that have state: `native_batch_norm`, and
/// each that takes a generator and no device. Other operators are not slowed down.
///
/// Assumes that every draw on the CPU passes through such an operator, and that no library uses the
/// dispatch key that torch sets aside for generic modes.
class OperatorHook {
 public:
  OperatorHook();
  OperatorHook(const OperatorHook&) = delete;
  OperatorHook& operator=(const OperatorHook&) = delete;
  virtual ~OperatorHook();

  /// The operator's arguments are the last in `stack`, and may be replaced.
  virtual void before_stateful_operator(const c10::FunctionSchema& schema,
                                        std::vector<c10::IValue>& stack) = 0;
};

}  // namespace gradwire
