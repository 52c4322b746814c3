#include "runner.h"

#include "cross_language.h"
#include "errors.h"
#include "function_names.h"
#include "hooks.h"
#include "optimizer_shard.h"
#include "rpc/thread_reset.h"
#include "runtime/builtins.h"
#include "values.h"
#include "waits.h"

namespace gradwire::python {
namespace {

py::handle trampoline_code;  // set at import, and never released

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

/// A pool thread has no Python frame, which `eval`, `globals` and other functions written in C look
/// for. So they are called from a frame whose globals are those of `__main__`.
py::object call_in_frame(py::handle function, py::handle positional,
                         py::handle keywords = nullptr) {
  if (PyFunction_Check(function.ptr()) || PyMethod_Check(function.ptr())) {
    return call_with(function, positional, keywords);
  }
  // A function that was kept would keep those globals from being finalized, and files unflushed.
  PyObject* main = PyImport_AddModule("__main__");
  if (main == nullptr) throw py::error_already_set();
  const py::object trampoline =
      checked(PyFunction_New(trampoline_code.ptr(), PyModule_GetDict(main)));
  if (keywords) return call(trampoline, function, positional, keywords);
  return call(trampoline, function, positional, py::dict());
}

bool is_asynchronous(py::handle function, py::handle result) {
  // The mark that torch's own decorator leaves, so that either one works.
  static PyObject* const kMark = PyUnicode_InternFromString("_wrapped_async_rpc_function");
  return PyCoro_CheckExact(result.ptr()) || PyObject_HasAttr(function.ptr(), kMark) != 0;
}

void finish_now_or_later(const std::shared_ptr<Invocation>& invocation, py::handle function,
                         py::object result) {
  if (is_asynchronous(function, result)) {
    call(hooks().finish_later, result, invocation);
  } else {
    finish(*invocation, std::move(result));
  }
}

void invoke(const std::shared_ptr<Invocation>& invocation, const py::tuple& parts) {
  py::object function = py::none();
  try {
    function = function_of(parts[0], invocation->request().function);
    const py::tuple positional = parts[1];
    const py::object keywords = parts[2].is_none() ? py::object() : py::dict(parts[2]);
    finish_now_or_later(invocation, function, call_in_frame(function, positional, keywords));
  } catch (const std::exception&) {
    invocation->fail_here(describe(to_exception(std::current_exception()), function));
  }
}

/// A method of a value that does not exist yet is queued again when it does, since waiting would
/// take a thread for each call. False if the call can run now.
bool postpone(const std::shared_ptr<Invocation>& invocation, const py::tuple& parts) {
  const std::shared_ptr<Reference> reference = reference_in(py::object(parts[0]));
  if (!reference) return false;
  References& table = reference->table();  // the invocation keeps it alive
  const std::shared_ptr<Slot> slot = table.slot(*reference);
  if (slot->done().is_set()) return false;
  const auto rest =
      std::make_shared<Job>([invocation, &table, held = std::make_shared<GilSafeObject>(parts)] {
        if (table.peers().is_lost(table.peers().self().id)) return;
        const ThreadReset reset(table.env(), table.peers());
        const CallScopeGuard scope(invocation->scope());
        const ParameterLock::Reader reader(table.env().parameter_lock, invocation->scope().context,
                                           invocation->caller());
        const WithGil gil;
        invoke(invocation, held->get());
      });
  // Moved on whole, since the I/O thread may end the slot and must not drop Python's objects.
  slot->when_done([&table, rest] {
    table.env().scheduler.post(Lane::kHandler, std::exchange(*rest, nullptr));
  });
  return true;
}

void forget_default_device() {
  if (Py_IsInitialized() == 0) return;
  const WithGil gil;
  try {
    call(py::module_::import("torch").attr("set_default_device"), py::none());
  } catch (const py::error_already_set&) {  // ignored: the modes are dropped all the same
  }
}

py::object positional_of(py::handle args) {
  if (args.is_none()) return py::tuple();
  if (!PyTuple_Check(args.ptr()) && !py::isinstance<py::iterable>(args)) {
    throw py::type_error("args must be a tuple of arguments, not " + std::string(py::repr(args)));
  }
  return checked(PySequence_Tuple(args.ptr()));
}

py::object keywords_of(py::handle kwargs) {
  if (kwargs.is_none()) return py::none();
  if (!PyDict_Check(kwargs.ptr()) && !py::hasattr(kwargs, "keys")) {
    if (!py::bool_(py::reinterpret_borrow<py::object>(kwargs))) return py::none();
    throw py::type_error("kwargs must be a dict, not " + std::string(py::repr(kwargs)));
  }
  if (py::len(kwargs) == 0) return py::none();
  return py::dict(py::reinterpret_borrow<py::object>(kwargs));
}

EncodedCall encode_call_by_name(py::handle name, py::handle args, py::handle kwargs) {
  Request request{.function = py::reinterpret_borrow<py::str>(name)};
  if (!keywords_of(kwargs).is_none()) {
    throw py::type_error(request.describe() + " is by name, and so takes no keyword arguments");
  }
  return {std::move(request), encode_cross_language_arguments(positional_of(args))};
}

}  // namespace

void prepare_runners() {
  const char* const source = "lambda __f, __args, __kwargs: __f(*__args, **__kwargs)";
  const py::object code = checked(Py_CompileString(source, "<remote call>", Py_eval_input));
  const py::dict none;
  const py::object function = checked(PyEval_EvalCode(code.ptr(), none.ptr(), none.ptr()));
  trampoline_code = py::object(function.attr("__code__")).release();
  ThreadReset::before_dropping_function_modes(forget_default_device);
}

EncodedCall encode_call(PeerId callee, py::handle function, py::handle args, py::handle kwargs) {
  Request request{.language = Request::Language::kPython};
  py::handle target = function;
  if (PyTuple_CheckExact(function.ptr()) && PyTuple_GET_SIZE(function.ptr()) == 2 &&
      reference_in(PyTuple_GET_ITEM(function.ptr(), 0))) {
    target = PyTuple_GET_ITEM(function.ptr(), 0);
    request.function = py::str(PyTuple_GET_ITEM(function.ptr(), 1));
  } else if (PyCallable_Check(function.ptr()) != 0) {
    FunctionName name = name_of(function, callee);
    request.function = std::move(name.text);
    if (name.importable) target = Py_None;
  } else if (PyUnicode_Check(function.ptr())) {
    return encode_call_by_name(function, args, kwargs);
  } else {
    throw py::type_error("function should be callable, or a name, but got " +
                         std::string(py::repr(function)));
  }
  return {std::move(request),
          encode(py::make_tuple(target, positional_of(args), keywords_of(kwargs)), callee)};
}

void PythonRunner::run(const std::shared_ptr<Invocation>& invocation) {
  std::optional<Payload> arguments = invocation->take_arguments();
  const WithGil gil;
  try {
    const py::tuple parts = decode(*std::exchange(arguments, std::nullopt));
    if (!postpone(invocation, parts)) invoke(invocation, parts);
  } catch (const std::exception&) {
    invocation->fail_here(describe(to_exception(std::current_exception())));
  }
}

NamedRunner::NamedRunner() : builtins_(make_builtins("python", &python_shard_factory())) {}

void NamedRunner::run(const std::shared_ptr<Invocation>& invocation) {
  const std::string& name = invocation->request().function;
  if (is_builtin(name)) return builtins_->run(invocation);
  std::optional<Payload> arguments = invocation->take_arguments();
  const WithGil gil;
  try {
    const py::tuple positional = decode(*std::exchange(arguments, std::nullopt));
    const py::object function = call(hooks().defined_function, to_text(name));
    finish_now_or_later(invocation, function, call_in_frame(function, positional));
  } catch (const std::exception&) {
    invocation->fail_here(describe(to_exception(std::current_exception())));
  }
}

void finish(Invocation& invocation, py::object result) {
  if (invocation.keeps_result()) {
    invocation.finish(std::make_shared<PythonObject>(std::move(result)));
    return;
  }
  const Payload payload = invocation.request().is_cross_language()
                              ? encode_cross_language(result)
                              : encode(result, invocation.caller());
  const WithoutGilIfLarge maybe_released(payload);
  invocation.reply(payload);
}

}  // namespace gradwire::python
