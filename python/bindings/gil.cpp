#include "gil.h"

#include <unistd.h>

#include <cstdlib>
#include <exception>

namespace gradwire::python {
namespace {

thread_local bool is_pool_thread = false;
std::terminate_handler earlier_terminate = nullptr;

[[noreturn]] void park() {
  for (;;) pause();
}

/// Runs C code, which throws nothing, so that any unwinding is CPython ending the thread.
template <class Action>
void parking_at_exit(const Action& action) {
  struct Guard {
    bool unwinding = true;
    ~Guard() {
      if (unwinding) park();
    }
  } guard;
  action();
  guard.unwinding = false;
}

PyGILState_STATE ensure_gil() {
  if (is_pool_thread && Py_IsInitialized() == 0) park();
  PyGILState_STATE state{};
  parking_at_exit([&] { state = PyGILState_Ensure(); });
  return state;
}

}  // namespace

PoolThreadState::PoolThreadState() {
  is_pool_thread = true;
  gil_ = ensure_gil();
  state_ = PyEval_SaveThread();
}

PoolThreadState::~PoolThreadState() {
  if (Py_IsInitialized() == 0) park();
  parking_at_exit([&] {
    PyEval_RestoreThread(state_);
    PyGILState_Release(gil_);
  });
}

void prepare_for_interpreter_exit() {
  if (earlier_terminate != nullptr) return;
  earlier_terminate = std::set_terminate([] {
    if (is_pool_thread && Py_IsInitialized() == 0) park();
    earlier_terminate();
    std::abort();
  });
}

WithGil::WithGil() : state_(ensure_gil()) {}

WithoutGil::~WithoutGil() {
  parking_at_exit([&] { PyEval_RestoreThread(state_); });
}

py::object call_with(py::handle function, py::handle arguments, py::handle keywords) {
  PyObject* result = nullptr;
  parking_at_exit([&] { result = PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); });
  return checked(result);
}

GilSafeObject::~GilSafeObject() {
  if (Py_IsInitialized() == 0) return;
  const WithGil gil;
  parking_at_exit([&] { Py_DECREF(object_); });
}

}  // namespace gradwire::python
