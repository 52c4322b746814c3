#include "runner.h"

#include "errors.h"
#include "function_names.h"
#include "hooks.h"
#include "values.h"
#include "waits.h"

namespace gradwire::python {
namespace {

py::object function_of(const py::object& target, const std::string& name) {
  if (target.is_none()) {
    try {
      return find_function(name);
    } catch (const py::error_already_set& error) {
      call(hooks().missing_function, name, to_exception(std::current_exception()));
      throw;
    }
  }
  const std::shared_ptr<Reference> reference = reference_in(target);
  if (!reference) return target;
  return await_local_value(*reference, Duration::zero()).attr(name.c_str());
}

bool is_asynchronous(py::handle function, py::handle result) {
  // The mark that torch's own decorator leaves, so that either one works.
  static PyObject* const kMark = PyUnicode_InternFromString("_wrapped_async_rpc_function");
  return PyCoro_CheckExact(result.ptr()) || PyObject_HasAttr(function.ptr(), kMark) != 0;
}

}  // namespace

EncodedCall encode_call(py::handle function, py::handle args, py::handle kwargs) {
  Request request{.language = Request::Language::kPython};
  py::handle target = function;
  if (PyTuple_CheckExact(function.ptr()) && PyTuple_GET_SIZE(function.ptr()) == 2 &&
      reference_in(PyTuple_GET_ITEM(function.ptr(), 0))) {
    target = PyTuple_GET_ITEM(function.ptr(), 0);
    request.function = py::str(PyTuple_GET_ITEM(function.ptr(), 1));
  } else if (PyCallable_Check(function.ptr()) != 0) {
    FunctionName name = name_of(function);
    request.function = std::move(name.text);
    if (name.importable) target = Py_None;
  } else {
    throw py::type_error("function should be callable, but got " + std::string(py::repr(function)));
  }
  const py::object positional =
      args.is_none() ? py::tuple() : checked(PySequence_Tuple(args.ptr()));
  py::object keywords = py::none();
  if (!kwargs.is_none() && py::len(kwargs) > 0) {
    keywords = py::dict(py::reinterpret_borrow<py::object>(kwargs));
  }
  return {std::move(request), encode(py::make_tuple(target, positional, keywords))};
}

void PythonRunner::run(const std::shared_ptr<Invocation>& invocation) {
  std::optional<Payload> arguments = invocation->take_arguments();
  const WithGil gil;
  py::object function = py::none();
  try {
    const py::tuple parts = decode(*std::exchange(arguments, std::nullopt));
    function = function_of(parts[0], invocation->request().function);
    const py::tuple positional = parts[1];
    const py::object keywords = parts[2].is_none() ? py::object() : py::dict(parts[2]);
    py::object result = call_with(function, positional, keywords);
    if (is_asynchronous(function, result)) {
      call(hooks().finish_later, result, invocation);
    } else {
      finish(*invocation, std::move(result));
    }
  } catch (const std::exception&) {
    invocation->fail_here(describe(to_exception(std::current_exception()), function));
  }
}

void finish(Invocation& invocation, py::object result) {
  if (invocation.keeps_result()) {
    invocation.finish(std::make_shared<PythonObject>(std::move(result)));
    return;
  }
  const Payload payload = encode(result);
  const WithoutGilIfLarge maybe_released(payload);
  invocation.reply(payload);
}

}  // namespace gradwire::python
