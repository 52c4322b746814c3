#include <c10/util/ScopeExit.h>

#include <vector>

#include "autograd/backward.h"
#include "autograd/context_state.h"
#include "bind.h"
#include "callback_guard.h"
#include "hooks.h"
#include "interrupts.h"
#include "tensor_stamp.h"
#include "torch_internals/autograd.h"
#include "values.h"

namespace gradwire::python {
namespace {

void backward(Runtime& runtime, int64_t context, const py::iterable& roots,
              const py::iterable& gradients, bool retain_graph, bool create_graph) {
  const std::vector<at::Tensor> root_tensors = to_tensors(roots);
  const std::vector<at::Tensor> gradient_tensors = to_tensors(gradients);
  EngineWarnings warnings;
  try {
    const WithoutGil released;
    runtime.backward().run(context, root_tensors, gradient_tensors, retain_graph, create_graph);
  } catch (...) {
    warnings.set_in_exception();
    throw;
  }
}

py::dict gradients_of(Runtime& runtime, int64_t context) {
  std::vector<std::pair<at::Tensor, at::Tensor>> entries;
  {
    const WithoutGil released;
    entries = runtime.contexts.get(context)->gradients.all();
  }
  py::dict gradients;
  for (const auto& [leaf, gradient] : entries) gradients[from_tensor(leaf)] = from_tensor(gradient);
  return gradients;
}

std::vector<at::Tensor> find_replicated(Node& node) {
  if (!is_ddp_sink(node)) return {};
  const WithGil gil;
  return to_tensors(call(hooks().replicated_parameters, python_object_of(node)));
}

// Ctrl-C can land between any two instructions of an `__enter__` or `__exit__` in Python, and would
// leave the thread in the context. Python never checks for it between a native one and its block.

/// The context manager that creates a context and releases it.
class NewContext {
 public:
  /// `find_worker` returns the process's worker, or raises.
  explicit NewContext(py::object find_worker) : find_worker_(std::move(find_worker)) {}

  GlobalId enter() {
    auto runtime = call(find_worker_).cast<std::shared_ptr<Runtime>>();
    outer_ = CallScope::current_context();
    id_ = runtime->contexts.enter();
    runtime_ = std::move(runtime);
    return id_;
  }

  void exit(const py::args& /*error*/) const {
    if (runtime_) runtime_->contexts.leave(id_, outer_);
  }

 private:
  const py::object find_worker_;
  std::shared_ptr<Runtime> runtime_;  // these three are guarded by the GIL
  GlobalId outer_ = 0;
  GlobalId id_ = 0;
};

/// The context manager that moves a thread into a context that exists, or out of any, and back.
/// For one thread.
class ContextSwitch {
 public:
  ContextSwitch() = default;
  ContextSwitch(std::shared_ptr<Runtime> runtime, GlobalId id)
      : runtime_(std::move(runtime)), id_(id) {}

  GlobalId enter() {
    before_.push_back(runtime_ ? runtime_->contexts.attach(id_) : CallScope::exchange_context(0));
    return id_;
  }

  void exit(const py::args& /*error*/) {
    if (before_.empty()) return;
    CallScope::exchange_context(before_.back());
    before_.pop_back();
  }

 private:
  const std::shared_ptr<Runtime> runtime_;
  const GlobalId id_ = 0;
  std::vector<GlobalId> before_;  // one for each block that is open
};

/// Calls `function` so that its remote calls are recorded, in the implicit context if need be.
py::object call_recorded(Runtime& runtime, const py::object& function, const py::args& arguments) {
  const auto leave = c10::make_scope_exit(
      [outer = runtime.contexts.enter_implicit()] { CallScope::exchange_context(outer); });
  return call_with(function, arguments);
}

/// For callbacks and tasks. Whoever runs those swallows what they raise, so Ctrl-C is raised again.
py::object run_in(const CallScope& scope, const py::object& function, const py::args& arguments) {
  DeferredInterrupt interrupt;
  const CallbackGuard guard(scope);
  try {
    return call_with(function, arguments);
  } catch (const py::error_already_set& error) {
    interrupt.keep(error.value());
    throw;
  }
}

}  // namespace

void register_ddp_support(Runtime& runtime) {
  runtime.backward().set_find_replicated(find_replicated);
}

void bind_autograd(py::module_& module, WorkerClass& worker) {
  module.def("current_context", [] { return CallScope::current_context(); });
  module.def("exchange_context", CallScope::exchange_context);
  module.def("stamp_of", [](py::handle tensor) { return stamp_of(to_tensor(tensor)); });
  py::class_<CallScope>(module, "Scope")
      .def_static("current", &CallScope::current)
      .def_readonly("context", &CallScope::context)
      .def_readonly("grad_enabled", &CallScope::grad_enabled)
      .def("run", run_in);
  py::class_<NewContext>(module, "NewContext")
      .def(py::init<py::object>())
      .def("__enter__", &NewContext::enter)
      .def("__exit__", &NewContext::exit);
  py::class_<ContextSwitch>(module, "ContextSwitch")
      .def(py::init<>())
      .def(py::init<std::shared_ptr<Runtime>, GlobalId>())
      .def("__enter__", &ContextSwitch::enter)
      .def("__exit__", &ContextSwitch::exit);
  worker.def("attach_context", [](Runtime& self, int64_t id) { return self.contexts.attach(id); })
      .def("recorded", call_recorded)
      .def("backward", backward)
      .def("gradients", gradients_of);
}

}  // namespace gradwire::python
