#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include <string_view>

#include "autograd/backward.h"
#include "autograd/context_state.h"
#include "bind.h"
#include "hooks.h"
#include "values.h"

namespace gradwire::python {
namespace {

void backward(Runtime& runtime, int64_t context, const py::iterable& roots,
              const py::iterable& gradients, bool retain_graph, bool create_graph) {
  const std::vector<at::Tensor> root_tensors = to_tensors(roots);
  const std::vector<at::Tensor> gradient_tensors = to_tensors(gradients);
  torch::PyWarningHandler warnings;  // makes the engine's warnings Python's, as in torch's own call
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

/// DDP passes its outputs through this Python node if some parameters may go unused.
std::vector<at::Tensor> find_replicated(Node& node) {
  if (std::string_view(typeid(node).name()).find("PyNode") == std::string_view::npos ||
      node.name() != "_DDPSinkBackward") {
    return {};
  }
  const WithGil gil;
  return to_tensors(call(hooks().replicated_parameters,
                         checked(torch::autograd::functionToPyObject(node.getptr()))));
}

}  // namespace

void teach_backward_about_ddp(Runtime& runtime) {
  runtime.backward().set_find_replicated(find_replicated);
}

void bind_autograd(py::module_& module, WorkerClass& worker) {
  module.def("current_context", [] { return Scope::current().context; });
  module.def("exchange_context", Scope::exchange_context);
  worker.def("enter_context", [](Runtime& self) { return self.contexts.enter(); })
      .def("leave_context", [](Runtime& self, int64_t id) { self.contexts.leave(id); })
      .def("attach_context", [](Runtime& self, int64_t id) { return self.contexts.attach(id); })
      .def("backward", backward)
      .def("gradients", gradients_of);
}

}  // namespace gradwire::python
