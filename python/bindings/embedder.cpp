#include "embedder.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <utility>

#include "errors.h"
#include "hooks.h"

namespace gradwire::python {
namespace {

std::atomic<unsigned long> main_thread = 0;
thread_local bool logging = false;

/// False if Python cannot log: a handler raised, or the interpreter is exiting.
bool log_with(py::handle hook, const std::string& message) {
  if (Py_IsInitialized() == 0) return false;
  const WithGil gil;
  const py::error_scope pending;  // this may run in a destructor, while an exception is on its way
  const auto restore =
      c10::make_scope_exit([before = std::exchange(logging, true)] { logging = before; });
  try {
    call(hook, to_text(message));
    return true;
  } catch (const py::error_already_set&) {
    return false;
  }
}

}  // namespace

void PythonEmbedder::set_main_thread(unsigned long ident) {
  main_thread = ident;
}

bool PythonEmbedder::is_main_thread() {
  return PyThread_get_thread_ident() == main_thread;
}

bool PythonEmbedder::is_logging() {
  return logging;
}

void PythonEmbedder::run_thread(const std::function<void()>& body) {
  const PoolThreadState state;
  body();
}

void PythonEmbedder::check_interrupt() {
  if (!is_main_thread()) return;
  const WithGil gil;
  if (PyErr_CheckSignals() == 0) return;
  const std::exception_ptr interrupt = std::make_exception_ptr(py::error_already_set());
  std::rethrow_exception(to_exception_ptr(to_exception(interrupt)));
}

Failure PythonEmbedder::describe(const std::exception_ptr& error) {
  const WithGil gil;
  return python::describe(to_exception(error));
}

void PythonEmbedder::raise(const Failure& failure) {
  const WithGil gil;
  std::rethrow_exception(to_exception_ptr(to_exception(failure)));
}

void PythonEmbedder::warn(const std::string& message) {
  if (!log_with(hooks().warn, message)) Embedder::warn(message);
}

void PythonEmbedder::inform(const std::string& message) {
  log_with(hooks().inform, message);
}

}  // namespace gradwire::python
