#include "optim/step.h"

#include "autograd/context_state.h"
#include "device/streams.h"

namespace gradwire {
namespace {

void step_in_context(Gradients& gradients, const std::vector<at::Tensor>& parameters,
                     const std::function<void()>& step) {
  const GradientsInPlace in_place(gradients, parameters);
  std::vector<at::Tensor> before;
  before.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) before.push_back(parameter.mutable_grad());
  step();
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& after = parameters[i].mutable_grad();
    if (!after.is_same(before[i])) gradients.replace(parameters[i], after);
  }
}

}  // namespace

void Stepper::step(GlobalId context, const std::vector<at::Tensor>& parameters,
                   const std::function<void()>& step) {
  const std::shared_ptr<ContextState> state = context != 0 ? contexts_.get(context) : nullptr;
  const std::lock_guard lock(mutex_);
  const Span span(env_.timeline, {Mark::Kind::kStep});
  follow_home_streams();
  state ? step_in_context(state->gradients, parameters, step) : step();
  lead_home_streams();
}

}  // namespace gradwire
