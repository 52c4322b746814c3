#pragma once

#include <memory>

#include "gil.h"
#include "runtime/runtime.h"

/// The parts of the module `gradwire._native`. `_native.pyi` lists what they define.
namespace gradwire::python {

using WorkerClass = py::class_<Runtime, std::shared_ptr<Runtime>>;

void bind_membership(py::module_& module, WorkerClass& worker);
void bind_placement(py::module_& module);
void bind_calls(py::module_& module, WorkerClass& worker);
void bind_references(py::module_& module, WorkerClass& worker);
void bind_devices(py::module_& module);
void bind_autograd(py::module_& module, WorkerClass& worker);
void bind_optim(py::module_& module, WorkerClass& worker);
void bind_remote_tensors(py::module_& module, WorkerClass& worker);
void bind_pipelines(py::module_& module);
void bind_parameters(py::module_& module);
void bind_observing(py::module_& module, WorkerClass& worker);

/// Tells the backward pass how to find the parameters of a DistributedDataParallel module.
void register_ddp_support(Runtime& runtime);

/// A worker's name or rank, or an object whose `name` is one.
const Member& find_member(Runtime& runtime, py::handle worker);

/// What a WorkerInfo is made from.
inline py::tuple name_and_rank(const Member& member) {
  return py::make_tuple(member.name, member.rank);
}

}  // namespace gradwire::python
