#pragma once

#include "gil.h"

namespace gradwire::python {

/// The Python half of the package, as far as C++ calls it. `rpc/_native_callbacks.py` lists
/// these objects. They are never released.
struct Hooks {
  py::handle dumps;
  py::handle loads;
  py::handle is_defined_on;
  py::handle describe_error;
  py::handle rebuild_error;
  py::handle as_runtime_error;
  py::handle missing_function;
  py::handle defined_function;
  py::handle finish_later;
  py::handle rref_type;
  py::handle wrap_handle;
  py::handle replicated_parameters;
  py::handle warn;
  py::handle inform;
};

inline Hooks& hooks() {
  static Hooks installed;
  return installed;
}

}  // namespace gradwire::python
