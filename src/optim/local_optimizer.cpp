#include "optim/local_optimizer.h"

#include <c10/core/GradMode.h>

#include "base/text.h"
#include "gradwire/error.h"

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

}  // namespace

void LocalOptimizer::add_group(const std::vector<at::Tensor>& parameters,
                               const Algorithm::Options& options) {
  groups_.push_back(algorithm.make(parameters, options));
  const std::lock_guard lock(mutex_);
  parameters_.insert(parameters_.end(), parameters.begin(), parameters.end());
}

Algorithm::Options& LocalOptimizer::options(size_t group) {
  if (group >= groups_.size()) throw Error(concat("this owner has no parameter group ", group));
  return groups_[group]->param_groups().front().options();
}

std::vector<at::Tensor> LocalOptimizer::parameters() {
  const std::lock_guard lock(mutex_);
  return parameters_;
}

void LocalOptimizer::step() {
  for (const auto& group : groups_) group->step();
}

LocalOptimizer::States LocalOptimizer::states() {
  const c10::NoGradGuard no_grad;
  States states;
  size_t position = 0;
  for (const auto& group : groups_) {
    for (const at::Tensor& parameter : group->param_groups().front().params()) {
      const auto found = group->state().find(parameter.unsafeGetTensorImpl());
      if (found != group->state().end()) states[position] = found->second->clone();
      ++position;
    }
  }
  for (const auto& [where, state] : states) {
    for_each_tensor(algorithm.state_fields(*state), [](std::string_view, at::Tensor& tensor) {
      tensor = tensor.to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true);
    });
  }
  return states;
}

void LocalOptimizer::load(States states) {
  const c10::NoGradGuard no_grad;
  std::vector<std::unique_ptr<torch::optim::Optimizer>> loaded;
  size_t position = 0;
  for (const auto& old : groups_) {
    const torch::optim::OptimizerParamGroup& group = old->param_groups().front();
    auto& fresh = *loaded.emplace_back(algorithm.make(group.params(), group.options()));
    for (const at::Tensor& parameter : group.params()) {
      auto entry = states.extract(position++);
      if (!entry) continue;
      for_each_tensor(algorithm.state_fields(*entry.mapped()),
                      [&](std::string_view name, at::Tensor& tensor) {
                        tensor = copy_for(parameter, name, tensor);
                      });
      fresh.state()[parameter.unsafeGetTensorImpl()] = std::move(entry.mapped());
    }
  }
  if (!states.empty()) throw Error(concat("this owner has no parameter ", states.begin()->first));
  groups_ = std::move(loaded);
}

}  // namespace gradwire
