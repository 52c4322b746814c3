#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

#include <functional>
#include <vector>

/// What a native `__torch_dispatch__` needs from torch's Python bindings. These need the GIL.
namespace gradwire::python {

/// The operator behind an object of `torch.ops`.
c10::OperatorHandle operator_of(pybind11::handle overload);

/// Every argument of the schema, in order. Numbers in the place of tensors become wrapped numbers.
std::vector<c10::IValue> to_stack(const c10::FunctionSchema& schema, pybind11::handle args,
                                  pybind11::handle kwargs);
pybind11::object from_stack(std::vector<c10::IValue> results);

/// Turns `tensor` and its Python object, in place, into an instance of `subclass`, which has a
/// `__torch_dispatch__`. Assumes that torch keeps that object for as long as the tensor lives.
void make_instance_of(pybind11::handle subclass, const at::Tensor& tensor);

/// Has `change` replace each gradient of a leaf before it is accumulated or returned. Python cannot
/// see this hook, and `register_hook` removes it.
void set_gradient_hook(const at::Tensor& leaf,
                       std::function<at::Tensor(const at::Tensor& leaf, const at::Tensor&)> change);

}  // namespace gradwire::python
