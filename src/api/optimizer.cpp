#include "gradwire/optimizer.h"

#include <exception>
#include <map>

#include "api/optimizer_functions.h"
#include "api/runtime.h"
#include "optim/local_optimizer.h"

namespace gradwire {
namespace {

const char* const kCreate = "gradwire.optimizer.create";
const char* const kStep = "gradwire.optimizer.step";
const char* const kZeroGrad = "gradwire.optimizer.zero_grad";

using Parameters = std::vector<Ref<at::Tensor>>;

/// Waits for all before it throws, so that no owner is still at work when the caller goes on.
template <class T, class Use>
void wait_for_all(const std::vector<Future<T>>& futures, const Use& use) {
  std::exception_ptr first_error;
  for (const Future<T>& future : futures) {
    try {
      use(future);
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace

void define_optimizer_functions(Worker& worker) {
  worker.define(kCreate, [&worker](const Parameters& references, const std::string& description) {
    std::vector<at::Tensor> parameters;
    for (const Ref<at::Tensor>& reference : references)
      parameters.push_back(reference.local_value());
    return worker.make_ref(LocalOptimizer(parameters, description));
  });
  worker.define(kStep, [&worker](const Ref<LocalOptimizer>& reference) {
    LocalOptimizer& optimizer = reference.local_value();
    runtime_of(worker).stepper.step(Scope::current().context, optimizer.parameters(),
                                    [&] { optimizer.step(); });
  });
  worker.define(kZeroGrad, [&worker](const Ref<LocalOptimizer>& reference) {
    const std::vector<at::Tensor>& parameters = reference.local_value().parameters();
    runtime_of(worker).stepper.step(0, parameters, [&] {
      for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();
    });
  });
}

Optimizer::Optimizer(Worker& worker, const Parameters& parameters,
                     const torch::optim::OptimizerOptions& options)
    : worker_(worker) {
  if (parameters.empty()) throw Error("the optimizer got an empty list of parameters");
  const std::string description = LocalOptimizer::describe(options);
  std::map<std::string, Parameters> by_owner;
  for (const Ref<at::Tensor>& parameter : parameters)
    by_owner[parameter.owner()].push_back(parameter);

  std::vector<Future<Ref<LocalOptimizer>>> creations;
  creations.reserve(by_owner.size());
  for (const auto& [owner, owned] : by_owner) {
    creations.push_back(worker.call_async<Ref<LocalOptimizer>>(owner, kCreate, owned, description));
  }
  wait_for_all(creations, [&](const auto& creation) { optimizers_.push_back(creation.get()); });
}

void Optimizer::step(const Context& context) {
  run_on_owners(kStep, context.id());
}

void Optimizer::step() {
  run_on_owners(kStep, 0);
}

void Optimizer::zero_grad() {
  run_on_owners(kZeroGrad, 0);
}

void Optimizer::run_on_owners(const std::string& function, int64_t context_id) {
  // The call brings the context to an owner that the forward pass never reached.
  const ScopeGuard scope({static_cast<GlobalId>(context_id), true});
  std::vector<Future<void>> steps;
  steps.reserve(optimizers_.size());
  for (const Ref<LocalOptimizer>& optimizer : optimizers_) {
    steps.push_back(worker_.call_async(optimizer.owner(), function, optimizer));
  }
  wait_for_all(steps, [](const Future<void>& each) { each.get(); });
}

}  // namespace gradwire
