#include "host.h"

#include <atomic>

#include "errors.h"
#include "hooks.h"

namespace gradwire::python {
namespace {

std::atomic<unsigned long> main_thread = 0;

}  // namespace

void PythonHost::set_main_thread(unsigned long ident) {
  main_thread = ident;
}

void PythonHost::run_thread(const std::function<void()>& body) {
  const PoolThreadState state;
  body();
}

void PythonHost::check_interrupt() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const WithGil gil;
  if (PyErr_CheckSignals() == 0) return;
  const std::exception_ptr interrupt = std::make_exception_ptr(py::error_already_set());
  std::rethrow_exception(to_exception_ptr(to_exception(interrupt)));
}

Failure PythonHost::describe(const std::exception_ptr& error) {
  const WithGil gil;
  return python::describe(to_exception(error));
}

void PythonHost::raise(const Failure& failure) {
  const WithGil gil;
  std::rethrow_exception(to_exception_ptr(to_exception(failure)));
}

void PythonHost::warn(const std::string& message) {
  const WithGil gil;
  try {
    call(hooks().warn, to_text(message));
  } catch (const py::error_already_set&) {
    Host::warn(message);
  }
}

}  // namespace gradwire::python
