#include "interrupts.h"

#include <utility>

#include "embedder.h"

namespace gradwire::python {
namespace {

/// An owned reference, or null. Only the main thread ever has one.
thread_local PyObject* deferred_interrupt = nullptr;

py::object take_deferred_interrupt() {
  return py::reinterpret_steal<py::object>(std::exchange(deferred_interrupt, nullptr));
}

/// Python calls this on the main thread, where it would call a signal handler.
int raise_deferred_interrupt(void* /*unused*/) {
  const py::object interrupt = take_deferred_interrupt();
  if (!interrupt) return 0;
  PyErr_SetObject(py::type::handle_of(interrupt).ptr(), interrupt.ptr());
  return -1;
}

}  // namespace

DeferredInterrupt::DeferredInterrupt() : interrupt_(take_deferred_interrupt()) {}

DeferredInterrupt::~DeferredInterrupt() {
  if (!interrupt_) return;
  if (deferred_interrupt == nullptr) deferred_interrupt = interrupt_.release().ptr();
  Py_AddPendingCall(raise_deferred_interrupt, nullptr);
}

bool DeferredInterrupt::keep(py::handle exception) {
  if (PyErr_GivenExceptionMatches(exception.ptr(), PyExc_KeyboardInterrupt) == 0 ||
      !PythonEmbedder::is_main_thread()) {
    return false;
  }
  interrupt_ = py::reinterpret_borrow<py::object>(exception);
  return true;
}

}  // namespace gradwire::python
