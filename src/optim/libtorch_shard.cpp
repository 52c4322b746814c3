#include "optim/libtorch_shard.h"

#include <c10/core/GradMode.h>

#include "base/mutex.h"
#include "base/text.h"
#include "optim/embedder_objects.h"
#include "optim/libtorch_records.h"
#include "rref/local_tensor.h"
#include "torch_internals/identity.h"

namespace gradwire {
namespace {

template <class Visit>
void for_each_tensor(const std::vector<Field>& fields, const Visit& visit) {
  for (const Field& field : fields) {
    at::Tensor* const* tensor = std::get_if<at::Tensor*>(&field.place);
    if (tensor != nullptr && (*tensor)->defined()) visit(field.name, **tensor);
  }
}

/// With the parameter's strides too, as the optimizer would have made it.
at::Tensor copy_for(const at::Tensor& parameter, std::string_view name, const at::Tensor& saved) {
  if (saved.sizes() != parameter.sizes()) {
    throw Error(concat("the saved '", name, "' has the shape ", saved.sizes(),
                       ", but its parameter has ", parameter.sizes()));
  }
  if (saved.layout() == at::kStrided) return parameter.detach().clone().copy_(saved);
  return saved.to(parameter.device(), parameter.scalar_type(), false, /*copy=*/true);
}

std::vector<at::Tensor> parameters_in(const Value& references) {
  std::vector<at::Tensor> parameters;
  for (const Value& each : references.as<Value::List>()) {
    const at::Tensor& parameter = parameters.emplace_back(
        local_tensor(*each.as<std::shared_ptr<Reference>>(), "a parameter must be a tensor"));
    if (!parameter.defined()) throw Error("can't optimize an undefined Tensor");
    if (!parameter.is_leaf()) throw Error("can't optimize a non-leaf Tensor");
  }
  return parameters;
}

class LibtorchShard final : public OptimizerShard {
 public:
  explicit LibtorchShard(const Algorithm& algorithm) : algorithm_(algorithm) {}

  std::vector<at::Tensor> parameters() override {
    const MutexLock lock(mutex_);
    return parameters_;
  }

  void add_group(const Record& group) override {
    const auto references = group.find("params");
    if (references == group.end()) throw Error("a parameter group lacks 'params'");
    const std::vector<at::Tensor> added = parameters_in(references->second);
    groups_.push_back(make_group(added, group));
    const MutexLock lock(mutex_);
    parameters_.insert(parameters_.end(), added.begin(), added.end());
  }

  void set_options(const OptionChanges& changes) override {
    for (const auto& [group, name, value] : changes) {
      if (group >= groups_.size()) throw Error(concat("this owner has no parameter group ", group));
      set_option(algorithm_, groups_[group]->param_groups().front().options(), name, value);
    }
  }

  void step() override {
    for (const auto& group : groups_) group->step();
  }

  void zero_grad(bool set_to_none) override {
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& parameter : parameters()) {
      at::Tensor& gradient = parameter.mutable_grad();
      if (gradient.defined()) gradient = set_to_none ? at::Tensor() : gradient.detach().zero_();
    }
  }

  OptimizerState state() override;
  CommitLoad prepare_load(OptimizerState state) override;

 private:
  using Group = std::shared_ptr<torch::optim::Optimizer>;

  Group make_group(const std::vector<at::Tensor>& parameters, const Record& record) const {
    const std::unique_ptr<Algorithm::Options> options = algorithm_.make_options();
    for (const auto& [name, value] : record) set_option(algorithm_, *options, name, value);
    return algorithm_.make(parameters, *options);
  }

  void check_group_count(size_t count) const {
    if (count == groups_.size()) return;
    throw Error(concat("this owner has ", groups_.size(), " parameter groups, not ", count));
  }

  const Algorithm& algorithm_;
  /// An optimizer each, since libtorch overrides some options of a group that is added to one, and
  /// its Adagrad makes no state for such a group. Guarded by the lock of StepExecutor::step.
  std::vector<Group> groups_;

  Mutex mutex_;
  std::vector<at::Tensor> parameters_ GUARDED_BY(mutex_);
};

OptimizerState LibtorchShard::state() {
  const c10::NoGradGuard no_grad;
  OptimizerState saved{.groups = std::vector<Record>(groups_.size())};
  size_t next = 0;
  for (const Group& group : groups_) {
    for (const at::Tensor& parameter : group->param_groups().front().params()) {
      const size_t index = next++;
      const auto found = group->state().find(identity_of(parameter));
      if (found == group->state().end()) continue;
      saved.parameters[index] = snapshot(to_value(record_of(algorithm_, *found->second)));
    }
  }
  return saved;
}

OptimizerShard::CommitLoad LibtorchShard::prepare_load(OptimizerState state) {
  const c10::NoGradGuard no_grad;
  check_group_count(state.groups.size());
  std::vector<Group> loaded;
  size_t index = 0;
  for (size_t group = 0; group < groups_.size(); ++group) {
    const std::vector<at::Tensor>& members = groups_[group]->param_groups().front().params();
    auto& fresh = *loaded.emplace_back(make_group(members, state.groups[group]));
    for (const at::Tensor& parameter : members) {
      const auto entry = state.parameters.extract(index++);
      auto saved = entry ? state_from(algorithm_, from_value<Record>(entry.mapped())) : nullptr;
      if (!saved) continue;
      for_each_tensor(algorithm_.state_fields(*saved),
                      [&](std::string_view name, at::Tensor& tensor) {
                        tensor = copy_for(parameter, name, tensor);
                      });
      fresh.state()[identity_of(parameter)] = std::move(saved);
    }
  }
  if (!state.parameters.empty()) {
    throw Error(concat("this owner has no parameter ", state.parameters.begin()->first));
  }
  return [this, loaded = std::move(loaded)] {
    check_group_count(loaded.size());
    groups_ = loaded;
    return std::vector<Record>(groups_.size());
  };
}

class LibtorchShardFactory final : public ShardFactory {
 public:
  std::vector<int64_t> identify(const Value& references) const override {
    std::vector<int64_t> identities;
    for (const at::Tensor& parameter : parameters_in(references)) {
      identities.push_back(reinterpret_cast<intptr_t>(identity_of(parameter)));
    }
    return identities;
  }

  /// Each Algorithm treats every parameter apart.
  void check_separable(const Value& /*optimizer*/, const std::vector<Record>& /*groups*/,
                       bool /*splits_group*/, bool /*starts_late*/) const override {}

  Created create(const Value& optimizer, const std::vector<Record>& groups) const override {
    auto shard = std::make_shared<LibtorchShard>(Algorithm::named(optimizer.as<std::string>()));
    for (const Record& group : groups) shard->add_group(group);
    return {std::move(shard)};
  }
};

}  // namespace

const ShardFactory& libtorch_shard_factory() {
  static const auto* const kFactory = new LibtorchShardFactory;  // pool threads may outlive main
  return *kFactory;
}

}  // namespace gradwire
