#pragma once

#include <torch/csrc/Exceptions.h>

#include <exception>

/// torch's translation of exceptions between C++ and Python. Everything here needs the GIL.
///
/// Assumes that torch's engine carries a Python exception between threads as a persisted
/// `python_error`, and that its bindings raise that exception again.
namespace gradwire::python {

/// A C++ exception that holds a Python exception. `restore()` sets it as Python's error.
using TorchPythonError = python_error;

/// Takes Python's current error, in the form that torch's engine carries.
inline std::exception_ptr take_python_error() {
  TorchPythonError error;
  error.persist();
  return std::make_exception_ptr(std::move(error));
}

/// Sets Python's error to what torch's own bindings would raise for `error`.
inline void set_python_error_as_torch(const std::exception_ptr& error) {
  torch::translate_exception_to_python(error);
}

}  // namespace gradwire::python
