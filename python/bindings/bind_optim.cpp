#include <optional>
#include <vector>

#include "bind.h"
#include "optim/coordinator.h"
#include "optimizer_shard.h"
#include "optimizer_values.h"
#include "runtime/builtins.h"
#include "values.h"

namespace gradwire::python {
namespace {

py::object step(Runtime& runtime, int64_t context, const py::iterable& parameters,
                py::handle routine, Access access) {
  std::vector<at::Tensor> tensors = to_tensors(parameters);
  py::object result;
  {
    const WithoutGil released;
    runtime.step_executor.step(context, tensors, access, [&] {
      const WithGil gil;
      result = call(routine);
    });
  }
  return result;
}

/// An OptimizerSpec from a `LibtorchTwin`, which also has the user's `spec`.
///
/// That object is held weakly. A factory often refers to whatever holds the optimizer, and Python's
/// collector cannot see a cycle that passes through here.
class PythonSpec final : public OptimizerSpec {
 public:
  PythonSpec(References& references, py::handle libtorch_spec)
      : encoder_{references, /*summarize=*/false},
        libtorch_spec_(checked(PyWeakref_NewProxy(libtorch_spec.ptr(), nullptr))) {}

  Value embedder_optimizer() const override {
    const WithGil gil;
    return encoder_.encode(py::object(libtorch_spec_.get().attr("spec")));
  }

  std::string algorithm(const std::string& owner) const override {
    const WithGil gil;
    return call(libtorch_spec_.get().attr("algorithm"), owner).cast<std::string>();
  }

  Record libtorch_defaults(const std::string& owner) const override {
    const WithGil gil;
    return encoder_.options(call(libtorch_spec_.get().attr("defaults"), owner));
  }

  Record libtorch_options(const std::string& owner, Record options) const override {
    const WithGil gil;
    return encoder_.options(
        call(libtorch_spec_.get().attr("options"), owner, to_python_object(to_value(options))));
  }

 private:
  const OptimizerValueEncoder encoder_;
  const GilSafeObject libtorch_spec_;
};

/// Runs a method of the coordinator without the GIL.
template <class Action>
auto coordinate(const Action& action) {
  try {
    const WithoutGil released;
    return action();
  } catch (const InvalidArgument& error) {
    throw py::value_error(error.what());
  }
}

/// 0 for None. Throws unless this thread may enter the context.
GlobalId usable_context(const OptimizerCoordinator& self, py::handle context) {
  if (context.is_none()) return 0;
  const auto id = context.cast<GlobalId>();
  const auto runtime = std::static_pointer_cast<Runtime>(self.references().env().owner.lock());
  CallScope::exchange_context(runtime->contexts.attach(id));
  return id;
}

OptimizerValueEncoder encoder_for(const OptimizerCoordinator& self) {
  return {self.references()};
}

// A ShardLayout's reference, whether it runs a Python optimizer, and its groups, parameters and
// identities.
using ShardParts =
    std::tuple<Value, bool, std::vector<size_t>, std::vector<size_t>, std::vector<int64_t>>;

py::tuple export_layout(const OptimizerCoordinator& self) {
  const auto layout = coordinate([&] { return self.layout(); });
  std::vector<ShardParts> shards;
  for (const ShardLayout& shard : layout->shards) {
    shards.emplace_back(Value{shard.reference}, shard.of_embedder, shard.groups, shard.parameters,
                        std::vector(shard.identities.begin(), shard.identities.end()));
  }
  return py::make_tuple(to_python_object(to_value(shards)), layout->groups, layout->parameters);
}

OptimizerLayout import_layout(References& references, const py::tuple& exported) {
  OptimizerLayout layout{{}, exported[1].cast<size_t>(), exported[2].cast<size_t>()};
  for (const py::handle each : exported[0]) {
    const auto shard = py::reinterpret_borrow<py::tuple>(each);
    const auto [unused, of_embedder, groups, parameters, identities] =
        from_value<ShardParts>(OptimizerValueEncoder{references}.encode(shard));
    layout.shards.push_back({reference_in(py::object(shard[0])), of_embedder, groups, parameters,
                             std::set(identities.begin(), identities.end())});
  }
  return layout;
}

std::unique_ptr<OptimizerCoordinator> make_coordinator(Runtime& runtime, py::handle libtorch_spec,
                                                       const py::object& layout) {
  return std::make_unique<OptimizerCoordinator>(
      shard_client(runtime, &python_shard_factory()),
      std::make_shared<PythonSpec>(runtime.references, libtorch_spec),
      layout.is_none() ? OptimizerLayout() : import_layout(runtime.references, layout));
}

py::object add_groups(OptimizerCoordinator& self, const py::list& given) {
  const OptimizerValueEncoder encoder = encoder_for(self);
  std::vector<ParameterGroup> groups;
  for (const py::handle each : given) {
    ParameterGroup& group = groups.emplace_back(ParameterGroup{{}, encoder.options(each)});
    for (const py::handle rref : each["params"]) group.parameters.push_back(reference_in(rref));
    if (!each.contains("param_names")) continue;
    for (const py::handle name : each["param_names"]) group.names.push_back(encoder.encode(name));
  }
  const auto added = coordinate([&] { return self.add_groups(groups); });
  return to_python_object(to_value(std::tuple(added.kept, added.defaults, added.options)));
}

void bind_coordinator(py::module_& module) {
  using Self = OptimizerCoordinator;
  py::class_<Self>(module, "OptimizerCoordinator")
      .def(py::init(&make_coordinator))
      .def("layout", export_layout)
      .def("add_groups", add_groups)
      .def("sent_options",
           [](const Self& self) {
             return to_python_object(to_value(coordinate([&] { return self.sent_options(); })));
           })
      .def("set_sent_options",
           [](Self& self, size_t first_group, py::handle groups) {
             const std::vector<Record> options = encoder_for(self).all_options(groups);
             coordinate([&] { self.set_sent_options(first_group, options); });
           })
      .def("step",
           [](Self& self, py::handle context, py::handle groups) {
             const GlobalId id = usable_context(self, context);
             const std::vector<Record> options = encoder_for(self).all_options(groups);
             coordinate([&] { self.step(id, options); });
           })
      .def("zero_grad", &Self::zero_grad, py::call_guard<WithoutGil>())
      .def("clip",
           [](Self& self, py::handle context, double max_norm, double norm_type, bool strict) {
             const GlobalId id = usable_context(self, context);
             return from_tensor(
                 coordinate([&] { return self.clip(id, max_norm, norm_type, strict); }));
           })
      .def(
          "unscale",
          [](Self& self, py::handle context, double factor) {
            const GlobalId id = usable_context(self, context);
            return to_python_object(to_value(coordinate([&] { return self.unscale(id, factor); })));
          })
      .def("state",
           [](Self& self, py::handle groups) {
             const std::vector<Record> options = encoder_for(self).all_options(groups);
             return to_python_object(to_value(coordinate([&] { return self.state(options); })));
           })
      .def("load", [](Self& self, const py::tuple& parts) {
        const OptimizerState state = encoder_for(self).state(parts);
        return to_python_object(to_value(coordinate([&] { return self.load(state); })));
      });
}

}  // namespace

void bind_optim(py::module_& module, WorkerClass& worker) {
  py::enum_<Access>(module, "Access")
      .value("STATE", Access::kState)
      .value("CLEAR", Access::kClear)
      .value("NORM", Access::kNorm)
      .value("STEP", Access::kStep)
      .value("LOAD", Access::kLoad);
  worker.def("step", step, py::arg(), py::arg(), py::arg(), py::arg("access") = Access::kState);
  bind_coordinator(module);
}

}  // namespace gradwire::python
