#include "bind.h"
#include "errors.h"
#include "hooks.h"
#include "torch_internals/torch_future.h"

namespace gradwire::python {
namespace {

void install_hooks(const py::object& source) {
  const auto kept = [&](const char* name) { return py::object(source.attr(name)).release(); };
  hooks() = {.dumps = kept("dumps"),
             .loads = kept("loads"),
             .is_defined_on = kept("is_defined_on"),
             .describe_error = kept("describe_error"),
             .rebuild_error = kept("rebuild_error"),
             .as_runtime_error = kept("as_runtime_error"),
             .missing_function = kept("missing_function"),
             .defined_function = kept("defined_function"),
             .finish_later = kept("finish_later"),
             .rref_type = kept("RRef"),
             .wrap_handle = kept("wrap_handle"),
             .replicated_parameters = kept("replicated_parameters"),
             .warn = kept("warn"),
             .inform = kept("inform")};
}

void define_module(py::module_& module) {
  register_error_translation();
  module.def("shares_types_with_torch", TorchFuture::is_usable);
  module.def("install_hooks", install_hooks);
  module.def("prepare_for_interpreter_exit", prepare_for_interpreter_exit);
  py::enum_<Failure::Kind>(module, "FailureKind")
      .value("LOCAL", Failure::Kind::kLocal)
      .value("REMOTE", Failure::Kind::kRemote)
      .value("BACKWARD", Failure::Kind::kBackward)
      .value("TIMEOUT", Failure::Kind::kTimeout)
      .value("LOST", Failure::Kind::kLost);

  WorkerClass worker(module, "Worker");
  bind_membership(module, worker);
  bind_placement(module);
  bind_calls(module, worker);
  bind_references(module, worker);
  bind_devices(module);
  bind_autograd(module, worker);
  bind_optim(module, worker);
  bind_remote_tensors(module, worker);
  bind_pipelines(module);
  bind_parameters(module);
  bind_observing(module, worker);
}

}  // namespace
}  // namespace gradwire::python

PYBIND11_MODULE(_native, module) {
  gradwire::python::define_module(module);
}
