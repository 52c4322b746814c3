#pragma once

#include <pybind11/pybind11.h>

#include <utility>

/// The GIL, for threads that may outlive the interpreter.
///
/// Before 3.14, CPython ends a thread that asks for the GIL during its exit by unwinding the
/// thread's stack, which C++ does not survive. Such a thread is parked for good instead.
namespace gradwire::python {

namespace py = pybind11;

/// The Python thread state that a pool thread keeps for its whole life, so that taking the GIL is
/// cheap and errors survive the way through torch's engine.
class PoolThreadState {
 public:
  PoolThreadState();
  PoolThreadState(const PoolThreadState&) = delete;
  PoolThreadState& operator=(const PoolThreadState&) = delete;
  ~PoolThreadState();

 private:
  PyGILState_STATE gil_{};
  PyThreadState* state_ = nullptr;
};

/// Also parks pool threads that are unwound inside torch, where C++ calls std::terminate.
void prepare_for_interpreter_exit();

class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* const state_;
};

/// Calls Python code, which may give up the GIL. `arguments` is a tuple; `keywords` may be null.
py::object call_with(py::handle function, py::handle arguments, py::handle keywords = nullptr);

template <class... Arguments>
py::object call(py::handle function, Arguments&&... arguments) {
  return call_with(function, py::make_tuple(std::forward<Arguments>(arguments)...));
}

/// A Python object that may be dropped without the GIL, also while the interpreter exits.
class GilSafeObject {
 public:
  explicit GilSafeObject(py::object object) : object_(object.release().ptr()) {}
  GilSafeObject(const GilSafeObject&) = delete;
  GilSafeObject& operator=(const GilSafeObject&) = delete;
  ~GilSafeObject();

  /// Needs the GIL.
  py::object get() const { return py::reinterpret_borrow<py::object>(object_); }

 private:
  PyObject* const object_;
};

/// Owns the result of a function of the C API, or throws its error.
inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace gradwire::python
