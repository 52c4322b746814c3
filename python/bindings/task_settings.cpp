#include "task_settings.h"

#include "torch_internals/default_device.h"

namespace gradwire::python {

TaskSettings::TaskSettings() : default_device_(default_device_record()) {}

py::object TaskSettings::run(const py::object& function, const py::args& arguments) {
  exchange_with_thread();
  py::object result;
  try {
    result = call_with(function, arguments);
  } catch (const py::error_already_set&) {
    exchange_with_thread();
    throw;
  }
  exchange_with_thread();
  return result;
}

void TaskSettings::exchange_with_thread() {
  TaskSettings of_thread;
  settings_.apply();
  set_default_device_record(default_device_);
  *this = std::move(of_thread);
}

}  // namespace gradwire::python
