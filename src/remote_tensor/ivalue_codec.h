#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include "base/bytes.h"

/// The arguments and results of torch's operators as bytes. The caller encodes the tensors.
namespace gradwire {

using TensorVisitor = c10::function_ref<void(const at::Tensor&)>;

/// False for what means nothing on another worker, such as a stream or an accelerator.
bool is_encodable(const c10::IValue& value);

/// `write_tensor` gets each defined tensor. Without `with_numbers`, numbers leave only their type,
/// and the result cannot be read back. Floats leave only their type without `with_floats`.
struct IValueWriter {
  Writer& out;
  TensorVisitor write_tensor;
  bool with_floats = true;

  void write(const c10::IValue& value, bool with_numbers = true) const;
};

/// `type` is that in the operator's schema.
c10::IValue read_ivalue(Reader& in, const c10::TypePtr& type,
                        c10::function_ref<at::Tensor()> read_tensor);

/// Visits the defined tensors in `value`.
void for_each_tensor_in(const c10::IValue& value, TensorVisitor visit);

/// A copy of `value` with each defined tensor replaced.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace);

}  // namespace gradwire
