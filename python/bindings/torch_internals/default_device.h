#pragma once

#include "../gil.h"

/// Python's own record of a thread's `torch.set_default_device`, beside the function mode that
/// applies the device. Everything here needs the GIL.
///
/// Assumes that the record is the attribute `device_context` of a thread-local object in `torch`.
namespace gradwire::python {

inline py::object default_device_holder() {
  return py::module_::import("torch").attr("_GLOBAL_DEVICE_CONTEXT");
}

/// None if this thread has set no default device.
inline py::object default_device_record() {
  return py::getattr(default_device_holder(), "device_context", py::none());
}

inline void set_default_device_record(py::handle record) {
  py::setattr(default_device_holder(), "device_context", record);
}

}  // namespace gradwire::python
