#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "../gil.h"

/// Python's tensor objects. Everything here needs the GIL.
///
/// Assumes that a tensor has one Python object at a time, which keeps its class.
namespace gradwire::python {

/// Also true for a subclass.
inline bool is_tensor_object(PyObject* object) {
  return THPVariable_Check(object);
}

/// Whether `type` is `torch.Tensor` itself.
inline bool is_tensor_class(PyTypeObject* type) {
  return type == reinterpret_cast<PyTypeObject*>(THPVariableClass);
}

inline bool is_exact_tensor_or_parameter(PyObject* object) {
  return THPVariable_CheckExact(object);
}

/// `object` must be a tensor.
inline const at::Tensor& unwrap_tensor(PyObject* object) {
  return THPVariable_Unpack(object);
}

/// None for an undefined tensor.
inline py::object wrap_tensor(const at::Tensor& tensor) {
  return checked(THPVariable_Wrap(tensor));
}

/// Runs the set-up that Python's side of torch does before its first tensor on an accelerator.
inline void initialize_device_in_python(at::Device device) {
  torch::utils::maybe_initialize_device(device);
}

}  // namespace gradwire::python
