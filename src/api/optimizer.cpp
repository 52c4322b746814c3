#include "gradwire/optimizer.h"

#include <ATen/ops/empty.h>

#include "base/text.h"
#include "gradwire/worker.h"
#include "optim/coordinator.h"
#include "optim/libtorch_records.h"
#include "runtime/builtins.h"
#include "runtime/runtime.h"
#include "torch_internals/identity.h"

namespace gradwire {
namespace {

using TorchOptimizer = torch::optim::Optimizer;

std::vector<at::Tensor> placeholder_parameters(size_t count) {
  std::vector<at::Tensor> tensors(count);
  for (at::Tensor& each : tensors) each = at::empty({0});
  return tensors;
}

/// Where each parameter's state is in `torch_optimizer`, by the parameter's number.
std::vector<void*> keys_of(const TorchOptimizer& torch_optimizer) {
  std::vector<void*> keys;
  for (const auto& group : torch_optimizer.param_groups()) {
    for (const at::Tensor& each : group.params()) keys.push_back(identity_of(each));
  }
  return keys;
}

class LibtorchSpec final : public OptimizerSpec {
 public:
  explicit LibtorchSpec(std::string_view name) : name_(name) {}

  std::string algorithm(const std::string& /*owner*/) const override { return name_; }

 private:
  const std::string name_;
};

}  // namespace

struct Optimizer::State {
  State(Worker& worker, const Algorithm::Options& options)
      : algorithm(Algorithm::of(options)),
        coordinator(shard_client(runtime_of(worker), nullptr),
                    std::make_shared<LibtorchSpec>(algorithm.name)),
        prototype(algorithm.make({}, options)) {
    prototype->param_groups().clear();
  }

  const Algorithm& algorithm;
  OptimizerCoordinator coordinator;
  /// Has the groups and their options, with a placeholder for each parameter, and no state.
  std::unique_ptr<TorchOptimizer> prototype;

  std::unique_ptr<TorchOptimizer> copy_of_prototype() const {
    std::unique_ptr<TorchOptimizer> copy = algorithm.make({}, prototype->defaults());
    copy->param_groups() = std::vector(prototype->param_groups());
    return copy;
  }

  std::vector<Record> options_of(TorchOptimizer& torch_optimizer) const {
    std::vector<Record> all;
    for (auto& group : torch_optimizer.param_groups())
      all.push_back(record_of(algorithm, group.options()));
    return all;
  }

  double clip(int64_t context, double max_norm, double norm_type) {
    return coordinator.clip(context, max_norm, norm_type, /*error_if_nonfinite=*/false)
        .item<double>();
  }
};

Optimizer::Optimizer(Worker& worker, const std::vector<Ref<at::Tensor>>& parameters,
                     const torch::optim::OptimizerOptions& options) {
  if (parameters.empty()) throw Error("the optimizer got an empty list of parameters");
  state_ = std::make_unique<State>(worker, options);
  add_group(parameters, options);
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

size_t Optimizer::add_group(const std::vector<Ref<at::Tensor>>& parameters,
                            const torch::optim::OptimizerOptions& options) {
  const Algorithm& algorithm = state_->algorithm;
  if (const Algorithm& given = Algorithm::of(options); &given != &algorithm) {
    throw Error(concat("this optimizer is ", algorithm.name, ", but the group has the options of ",
                       given.name));
  }
  algorithm.make({}, options);  // checks them before any owner takes the group
  std::unique_ptr<Algorithm::Options> own = options.clone();
  ParameterGroup group{{}, record_of(algorithm, *own)};
  for (const Ref<at::Tensor>& each : parameters) {
    group.parameters.push_back(to_value(each).as<std::shared_ptr<Reference>>());
  }
  const size_t count = state_->coordinator.add_groups({group}).kept.front().size();
  auto& groups = state_->prototype->param_groups();
  groups.emplace_back(placeholder_parameters(count), std::move(own));
  return groups.size() - 1;
}

torch::optim::OptimizerOptions& Optimizer::options(size_t group) {
  auto& groups = state_->prototype->param_groups();
  if (group < groups.size()) return groups[group].options();
  throw Error(concat("there is no parameter group ", group, "; the optimizer has ", groups.size()));
}

TorchOptimizer& Optimizer::for_scheduler() {
  return *state_->prototype;
}

void Optimizer::step(const Context& context) {
  state_->coordinator.step(context.id(), state_->options_of(*state_->prototype));
}

void Optimizer::step() {
  state_->coordinator.step(0, state_->options_of(*state_->prototype));
}

void Optimizer::zero_grad() {
  state_->coordinator.zero_grad(/*set_to_none=*/true);
}

double Optimizer::clip_grad_norm(const Context& context, double max_norm, double norm_type) {
  return state_->clip(context.id(), max_norm, norm_type);
}

double Optimizer::clip_grad_norm(double max_norm, double norm_type) {
  return state_->clip(0, max_norm, norm_type);
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  const std::unique_ptr<TorchOptimizer> whole = state_->copy_of_prototype();
  const std::vector<void*> keys = keys_of(*whole);
  const OptimizerState saved = state_->coordinator.state(state_->options_of(*whole));
  for (const auto& [number, record] : saved.parameters) {
    auto state = state_from(state_->algorithm, from_value<Record>(record));
    if (state) whole->state()[keys.at(number)] = std::move(state);
  }
  whole->save(archive);
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  const Algorithm& algorithm = state_->algorithm;
  const std::unique_ptr<TorchOptimizer> whole = state_->copy_of_prototype();
  try {
    whole->load(archive);
  } catch (const c10::Error& error) {
    throw Error(concat("this archive does not fit this ", algorithm.name,
                       " and its groups: ", error.what_without_backtrace()));
  }
  const std::vector<Record> loaded = state_->options_of(*whole);
  OptimizerState state{.groups = loaded};
  const std::vector<void*> keys = keys_of(*whole);
  for (size_t number = 0; number < keys.size(); ++number) {
    const auto found = whole->state().find(keys[number]);
    if (found == whole->state().end() || !found->second) continue;
    state.parameters[number] = to_value(record_of(algorithm, *found->second));
  }
  state_->coordinator.load(state);
  // In place, since the user may hold a reference to them.
  for (size_t group = 0; group < loaded.size(); ++group) {
    for (const auto& [name, value] : loaded[group]) {
      set_option(algorithm, options(group), name, value);
    }
  }
}

}  // namespace gradwire
