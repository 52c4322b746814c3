#include "gradwire/optimizer.h"

#include <ATen/ops/empty.h>

#include "api/optimizer_shares.h"
#include "base/text.h"

namespace gradwire {
namespace {

using Stock = torch::optim::Optimizer;

std::vector<at::Tensor> stand_ins(size_t count) {
  std::vector<at::Tensor> tensors(count);
  for (at::Tensor& each : tensors) each = at::empty({0});
  return tensors;
}

/// Where each parameter's state is in `stock`, by the parameter's number.
std::vector<void*> keys_of(const Stock& stock) {
  std::vector<void*> keys;
  for (const auto& group : stock.param_groups()) {
    for (const at::Tensor& each : group.params()) keys.push_back(each.unsafeGetTensorImpl());
  }
  return keys;
}

}  // namespace

struct Optimizer::State {
  const Algorithm& algorithm;
  OptimizerShares shares;
  /// Has the groups and their options, with a stand-in for each parameter, and no state.
  std::unique_ptr<Stock> outline;

  std::unique_ptr<Stock> copy_of_outline() const {
    std::unique_ptr<Stock> copy = algorithm.make({}, outline->defaults());
    copy->param_groups() = std::vector(outline->param_groups());
    return copy;
  }

  OptimizerShares::Options options_of(Stock& stock) const {
    OptimizerShares::Options all;
    for (auto& group : stock.param_groups()) all.push_back(record_of(algorithm, group.options()));
    return all;
  }

  double clip(int64_t context, double max_norm, double norm_type) const {
    if (!(max_norm >= 0)) throw Error(concat("max_norm must be 0 or more, not ", max_norm));
    return shares.clip(context, max_norm, norm_type);
  }
};

Optimizer::Optimizer(Worker& worker, const std::vector<Ref<at::Tensor>>& parameters,
                     const torch::optim::OptimizerOptions& options) {
  if (parameters.empty()) throw Error("the optimizer got an empty list of parameters");
  const Algorithm& algorithm = Algorithm::of(options);
  state_ = std::make_unique<State>(
      State{algorithm, {worker, std::string(algorithm.name)}, algorithm.make({}, options)});
  state_->outline->param_groups().clear();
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
  const size_t count = state_->shares.add_group(parameters, record_of(algorithm, *own));
  auto& groups = state_->outline->param_groups();
  groups.emplace_back(stand_ins(count), std::move(own));
  return groups.size() - 1;
}

torch::optim::OptimizerOptions& Optimizer::options(size_t group) {
  auto& groups = state_->outline->param_groups();
  if (group < groups.size()) return groups[group].options();
  throw Error(concat("there is no parameter group ", group, "; the optimizer has ", groups.size()));
}

Stock& Optimizer::for_scheduler() {
  return *state_->outline;
}

void Optimizer::step(const Context& context) {
  state_->shares.step(context.id(), state_->options_of(*state_->outline));
}

void Optimizer::step() {
  state_->shares.step(0, state_->options_of(*state_->outline));
}

void Optimizer::zero_grad() {
  state_->shares.zero_grad();
}

double Optimizer::clip_grad_norm(const Context& context, double max_norm, double norm_type) {
  return state_->clip(context.id(), max_norm, norm_type);
}

double Optimizer::clip_grad_norm(double max_norm, double norm_type) {
  return state_->clip(0, max_norm, norm_type);
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  const std::unique_ptr<Stock> whole = state_->copy_of_outline();
  const std::vector<void*> keys = keys_of(*whole);
  for (auto& [number, record] : state_->shares.states()) {
    auto state = state_from(state_->algorithm, std::move(record));
    if (state) whole->state()[keys.at(number)] = std::move(state);
  }
  whole->save(archive);
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  const Algorithm& algorithm = state_->algorithm;
  const std::unique_ptr<Stock> whole = state_->copy_of_outline();
  try {
    whole->load(archive);
  } catch (const c10::Error& error) {
    throw Error(concat("this archive does not fit this ", algorithm.name,
                       " and its groups: ", error.what_without_backtrace()));
  }
  OptimizerShares::States states;
  const std::vector<void*> keys = keys_of(*whole);
  for (size_t number = 0; number < keys.size(); ++number) {
    const auto found = whole->state().find(keys[number]);
    if (found == whole->state().end() || !found->second) continue;
    states[number] = record_of(algorithm, *found->second);
  }
  const OptimizerShares::Options loaded = state_->options_of(*whole);
  state_->shares.load(states, loaded);
  // In place, since the user may hold a reference to them.
  for (size_t group = 0; group < loaded.size(); ++group) {
    for (const auto& [name, value] : loaded[group]) {
      set_option(algorithm, options(group), name, value);
    }
  }
}

}  // namespace gradwire
