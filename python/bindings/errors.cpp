#include "errors.h"

#include "hooks.h"
#include "interrupts.h"
#include "torch_internals/exceptions.h"

namespace gradwire::python {
namespace {

void set_error(py::handle exception) {
  PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
}

/// Sets Python's error for the exceptions that are ours or that we throw, and rethrows others.
void translate(const std::exception_ptr& error) {
  const auto set = [](Failure::Kind kind, const char* message, const std::string& worker) {
    set_error(to_exception(Failure{kind, message, worker}));
  };
  try {
    std::rethrow_exception(error);
  } catch (const CallTimeout& caught) {
    set(Failure::Kind::kTimeout, caught.what(), caught.worker());
  } catch (const WorkerLost& caught) {
    set(Failure::Kind::kLost, caught.what(), caught.worker());
  } catch (const Error& caught) {
    set(Failure::Kind::kLocal, caught.what(), "");
  } catch (const StoredFailure& caught) {
    set_error(to_exception(caught.read()));
  } catch (TorchPythonError& caught) {
    caught.restore();
  } catch (const py::builtin_exception& caught) {
    caught.set_error();
  }
}

}  // namespace

py::str to_text(std::string_view text) {
  return checked(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

py::object to_exception(const Failure& failure) {
  return call(hooks().rebuild_error, failure.kind, to_text(failure.message), failure.worker,
              py::bytes(failure.exception));
}

py::object to_exception(const std::exception_ptr& error) {
  // torch's engine leaves the error set as well as throwing it.
  std::optional<py::error_already_set> pending;
  if (PyErr_Occurred() != nullptr) pending.emplace();
  try {
    translate(error);
  } catch (const py::error_already_set& caught) {
    pending.emplace(caught);
  } catch (const std::exception&) {
    set_python_error_as_torch(error);
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "an exception that is not a std::exception");
  }
  if (PyErr_Occurred() != nullptr || !pending) pending.emplace();
  if (pending->trace()) PyException_SetTraceback(pending->value().ptr(), pending->trace().ptr());
  return pending->value();
}

Failure describe(py::handle exception, py::handle function) {
  try {
    const py::tuple parts = call(hooks().describe_error, exception, function);
    return {.message = py::bytes(parts[0]), .exception = py::bytes(parts[1])};
  } catch (const py::error_already_set& error) {
    DeferredInterrupt().keep(error.value());
    return {.message = std::string("an exception that cannot be described, of type ") +
                       Py_TYPE(exception.ptr())->tp_name};
  }
}

std::exception_ptr to_exception_ptr(py::handle exception) {
  set_error(exception);
  return take_python_error();
}

void register_error_translation() {
  // For every module, since torch's own bindings throw it.
  py::register_exception_translator(
      [](std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
        try {
          if (error) std::rethrow_exception(error);
        } catch (const StoredFailure& stored) {
          set_error(to_exception(stored.read()));
        }
      });
  py::register_local_exception_translator(
      [](std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
        if (error) translate(error);
      });
}

}  // namespace gradwire::python
