#include <pybind11/stl.h>

#include <unordered_map>

#include "../bind.h"
#include "../errors.h"
#include "../torch_internals/torch_dispatch.h"
#include "../values.h"
#include "os/cgroups.h"
#include "os/heap.h"
#include "remote_tensor/copies.h"
#include "remote_tensor/dispatch.h"
#include "remote_tensor/ivalue_codec.h"
#include "remote_tensor/mirror.h"
#include "remote_tensor/tensor_spec.h"
#include "torch_internals/dense_tensors.h"
#include "torch_internals/dispatcher.h"
#include "torch_internals/python_key.h"

namespace gradwire::python {
namespace {

py::handle remote_tensor_class;  // set at import, and never released

void mark_if_remote(const at::Tensor& tensor) {
  if (RemoteStorage::of(tensor) != nullptr) make_instance_of(remote_tensor_class, tensor);
}

/// torch's errors keep their classes, such as IndexError. Needs the GIL.
[[noreturn]] void rethrow_for_python() {
  std::rethrow_exception(to_exception_ptr(to_exception(std::current_exception())));
}

/// A Shortcut.
bool dispatch_natively(const void* traits, Stack& stack) {
  bool has_other_subclass = false;
  for (const c10::IValue& argument : stack) {
    for_each_tensor_in(argument, [&](const at::Tensor& tensor) {
      has_other_subclass |= has_python_dispatch(tensor) && RemoteStorage::of(tensor) == nullptr;
    });
  }
  if (has_other_subclass) return false;
  try {
    std::optional<WithoutGil> released;
    if (PyGILState_Check() != 0) released.emplace();
    dispatch_remote(*static_cast<const OperatorTraits*>(traits), stack);
  } catch (const std::exception&) {
    const WithGil gil;
    rethrow_for_python();
  }
  std::optional<WithGil> gil;
  for (const c10::IValue& result : stack) {
    for_each_tensor_in(result, [&](const at::Tensor& tensor) {
      if (has_python_dispatch(tensor)) return;
      if (!gil) gil.emplace();
      mark_if_remote(tensor);
    });
  }
  return true;
}

const OperatorTraits& traits_of(py::handle overload) {
  // Guarded by the GIL. It holds its keys, so that their addresses stay theirs.
  static auto& known = *new std::unordered_map<PyObject*, OperatorTraits>;
  if (const auto found = known.find(overload.ptr()); found != known.end()) return found->second;
  OperatorTraits fresh(operator_of(overload));
  const OperatorTraits& op =
      known.emplace(overload.inc_ref().ptr(), std::move(fresh)).first->second;
  if (op.kind != OperatorTraits::Kind::kComposite && op.kind != OperatorTraits::Kind::kSet) {
    add_shortcut(op.handle, dispatch_natively, &op);
  }
  return op;
}

/// RemoteTensor's `__torch_dispatch__`, for an operator's first call and beside other subclasses.
py::object dispatch(py::handle /*cls*/, py::handle overload, const py::tuple& types,
                    py::handle args, py::handle kwargs) {
  // Another subclass goes first, and comes back here with the tensors inside it.
  if (types.size() > 1) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  try {
    const OperatorTraits& op = traits_of(overload);
    Stack stack = to_stack(op.handle.schema(), args, kwargs);
    if (op.kind == OperatorTraits::Kind::kMetadata) {
      dispatch_remote(op, stack);
    } else {
      const WithoutGil released;
      dispatch_remote(op, stack);
    }
    for (const c10::IValue& result : stack) for_each_tensor_in(result, mark_if_remote);
    return from_stack(std::move(stack));
  } catch (const std::exception&) {
    rethrow_for_python();
  }
}

/// An operator of the backward pass runs where most of its operands are, which may not be where the
/// parameter is.
at::Tensor move_to_owner_of(const at::Tensor& parameter, const at::Tensor& gradient) {
  Site owner = site_of(parameter);
  if (owner == nullptr || !has_spec(gradient) || site_of(gradient) == owner) return gradient;
  owner->check();
  const at::Tensor moved = allocate_like(gradient, *owner);
  {
    const WithGil gil;
    mark_if_remote(moved);
  }
  return moved.copy_(gradient);
}

py::object as_remote_bytes(const c10::Storage& storage) {
  const at::Tensor bytes = bytes_of(storage);
  mark_if_remote(bytes);
  return from_tensor(bytes);
}

py::object copy_storage_of(py::handle source, InstructionStream& owner, StorageRole role,
                           bool waits) {
  const at::Tensor tensor = to_tensor(source);
  c10::Storage copy;
  {
    const WithoutGil released;
    const KernelsOnlyGuard kernels_only;
    if (site_of(tensor) != nullptr) prepare_use(tensor);
    copy = copy_storage(tensor.storage(), owner, std::move(role), waits);
  }
  return as_remote_bytes(copy);
}

/// A parameter's storage has the name of its module.
StorageRole role_of(std::optional<std::string> module) {
  if (!module) return {};
  return {StorageRole::Kind::kParameter, std::make_shared<std::string>(*std::move(module))};
}

InstructionStream& stream_to(Runtime& runtime, py::handle owner) {
  return runtime.tensor_client.stream_to(find_member(runtime, owner).id);
}

py::object copy_storage_to(Runtime& runtime, py::handle source, py::handle owner,
                           std::optional<std::string> module, bool waits) {
  return copy_storage_of(source, stream_to(runtime, owner), role_of(std::move(module)), waits);
}

py::object allocate_storage(Runtime& runtime, size_t bytes, py::handle owner,
                            std::optional<std::string> module) {
  InstructionStream& stream = stream_to(runtime, owner);
  c10::Storage storage;
  {
    const WithoutGil released;
    stream.check();
    storage = RemoteStorage::allocate(stream, bytes, role_of(std::move(module)));
  }
  return as_remote_bytes(storage);
}

py::object copy_storage_beside(py::handle source, py::handle remote) {
  const RemoteStorage* like = RemoteStorage::of(to_tensor(remote));
  if (like == nullptr) throw py::value_error("expected a remote tensor");
  return copy_storage_of(source, *like->stream, like->role, /*waits=*/true);
}

/// The seconds that each owner has worked, by its name.
std::map<std::string, double> synchronize_tensors(Runtime& runtime) {
  std::map<std::string, double> busy;
  for (const auto& [owner, time] : runtime.tensor_client.synchronize()) {
    busy[runtime.peers.member(owner).name] = std::chrono::duration<double>(time).count();
  }
  return busy;
}

void set_storage(py::handle target, py::handle bytes) {
  const at::Tensor tensor = to_tensor(target);
  const c10::Storage storage = to_tensor(bytes).storage();
  if (storage.nbytes() != tensor.storage().nbytes()) throw py::value_error("the sizes differ");
  make_instance_of(remote_tensor_class, tensor);  // first, since it may fail
  replace_storage(tensor, storage);
}

py::object local_alias(py::handle value) {
  at::Tensor tensor = to_tensor(value);
  {
    const WithoutGil released;
    const KernelsOnlyGuard kernels_only;
    tensor = site_of(tensor) != nullptr ? mirror_of(tensor)
                                        : TensorSpec::of(tensor).view_of(tensor.storage());
  }
  return from_tensor(tensor);
}

std::optional<std::string> owner_of(py::handle tensor) {
  Site owner = site_of(to_tensor(tensor));
  return owner != nullptr ? std::optional(owner->owner_name()) : std::nullopt;
}

py::tuple describe_storage(py::handle value) {
  const at::Tensor tensor = to_tensor(value);
  const c10::Storage& storage = tensor.storage();
  return py::make_tuple(reinterpret_cast<uintptr_t>(storage_impl_of(tensor)), storage.nbytes(),
                        storage.use_count());
}

}  // namespace

void bind_remote_tensors(py::module_& module, WorkerClass& worker) {
  module.def("set_remote_tensor_class", [](py::type type) { remote_tensor_class = type.release(); })
      .def("dispatch", dispatch, py::arg(), py::arg(), py::arg(), py::arg("args"),
           py::arg("kwargs") = py::none())
      .def("owner_of", owner_of)
      .def("describe_storage", describe_storage)
      .def("copy_storage_beside", copy_storage_beside)
      .def("storage_of", [](py::handle any) { return as_remote_bytes(to_tensor(any).storage()); })
      .def("set_storage", set_storage)
      .def("local_alias", local_alias)
      .def("keep_gradient_on_owner",
           [](py::handle leaf) { set_gradient_hook(to_tensor(leaf), move_to_owner_of); });
  const py::call_guard<WithoutGil> without_gil;
  module.def("keep_freed_memory", keep_freed_memory)
      .def("release_freed_memory", release_freed_memory, without_gil)
      .def("memory_room", []() -> std::optional<std::pair<size_t, uint64_t>> {
        const std::optional<MemoryRoom> room = memory_room();
        if (!room) return std::nullopt;
        return std::pair(room->bytes, room->group);
      });
  worker.def("copy_storage_to", copy_storage_to)
      .def("set_tensor_device",
           [](Runtime& self, const std::string& name) { self.tensor_server.set_device(name); })
      .def("allocate_storage", allocate_storage)
      .def("synchronize_tensors", synchronize_tensors, without_gil)
      .def(
          "check_tensors", [](Runtime& self) { self.tensor_client.check(); }, without_gil)
      .def(
          "add_tensor_barrier", [](Runtime& self) { return self.tensor_client.add_barrier(); },
          without_gil);
}

}  // namespace gradwire::python
