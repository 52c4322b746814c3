#include "optim/step.h"

#include <optional>

#include "autograd/context_state.h"

namespace gradwire {

void Stepper::step(GlobalId context, const std::vector<at::Tensor>& parameters,
                   const std::function<void()>& step) {
  const std::shared_ptr<ContextState> state = context != 0 ? contexts_.get(context) : nullptr;
  const std::lock_guard lock(mutex_);
  std::optional<GradientsInPlace> gradients;
  if (state) gradients.emplace(state->gradients, parameters);
  step();
}

}  // namespace gradwire
