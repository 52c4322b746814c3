#include "optim/step_executor.h"

#include <c10/core/DeviceGuard.h>

#include "autograd/context_state.h"
#include "autograd/grad_lock.h"
#include "device/streams.h"

namespace gradwire {
namespace {

/// Zeros are what `zero_grad(set_to_none=False)` leaves.
bool has_nonzero_grad(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.mutable_grad();
  if (!gradient.defined() || gradient.is_meta()) return false;
  return (gradient.is_sparse() ? gradient.coalesce().values() : gradient).ne(0).any().item<bool>();
}

/// Whether `trainer` may have run a pass into `.grad` here that left no note in its context. Such a
/// pass had no context, or stayed on the trainer, where it is torch's alone.
bool may_have_run_plain_pass(Contexts& contexts, PeerId trainer, PeerId self) {
  if (trainer == self) return true;
  const std::shared_ptr<ContextState> implicit = contexts.find(implicit_context_of(trainer));
  return implicit && implicit->had_plain_pass;
}

void refuse_if_gradients_are_in_grad(ContextState& state, bool may_be_plain,
                                     const std::vector<at::Tensor>& parameters) {
  const bool plain = state.had_plain_pass || (may_be_plain && !state.had_context_pass);
  if (!plain && !state.had_user_backward) return;
  const bool missed = std::ranges::any_of(parameters, [&](const at::Tensor& parameter) {
    return !state.gradients.holds(parameter) && has_nonzero_grad(parameter);
  });
  if (!missed) return;
  if (plain) {
    throw Error(
        "the optimizer was given a context, but a parameter has its gradient in `.grad`, where "
        "loss.backward() puts it. Call step() and clip_grad_norm_() without the context, or run "
        "the pass with autograd.backward(context_id, [loss])");
  }
  throw Error(
      "a parameter has a gradient in `.grad` and none in the context, so a hook or a custom "
      "autograd Function may have written `.grad` itself. Use loss.backward() and step() without "
      "the "
      "context. If the gradient is left over from earlier, call zero_grad() first");
}

void refuse_if_gradients_are_in_context(UnusedGradients& unused, PeerId trainer,
                                        const std::vector<at::Tensor>& parameters) {
  if (!unused.take(trainer, parameters) || std::ranges::any_of(parameters, has_nonzero_grad)) {
    return;
  }
  throw Error(
      "the optimizer was given no context, but autograd.backward(context_id, ...) put the "
      "gradients there and not in `.grad`. Pass the context's id to step() and clip_grad_norm_(), "
      "inside the context, or run the pass with loss.backward()");
}

}  // namespace

void StepExecutor::step(GlobalId context, std::vector<at::Tensor>& parameters, Access access,
                        const std::function<void()>& function) {
  const std::shared_ptr<ContextState> state = context != 0 ? contexts_.get(context) : nullptr;
  const PeerId trainer =
      context != 0 ? creator_of(context) : ParameterLock::Reader::current_trainer(self_);
  // Optimizers ask about the current stream, which would make a context on a pool thread's GPU 0.
  const auto on_device = std::ranges::find_if(parameters, is_on_accelerator);
  const c10::OptionalDeviceGuard device(
      on_device == parameters.end() ? std::nullopt : std::optional(on_device->device()));
  GradLock grad_lock(env_);
  const Span span(env_.timeline, {TracePoint::Kind::kStep});
  const bool updates = access == Access::kStep || access == Access::kLoad;
  // Before the leaves are locked, since a pass that waits for one of them would never pause.
  std::optional<ParameterLock::Writer> writer;
  if (updates) writer.emplace(env_.parameter_lock, trainer);
  wait_default_streams();

  if (access != Access::kLoad) grad_lock.lock_leaves(parameters);
  if (access == Access::kNorm || access == Access::kStep) {
    if (state) {
      refuse_if_gradients_are_in_grad(*state, may_have_run_plain_pass(contexts_, trainer, self_),
                                      parameters);
    } else {
      refuse_if_gradients_are_in_context(contexts_.unused_gradients, trainer, parameters);
    }
  }
  if (access == Access::kClear || access == Access::kStep) {
    contexts_.unused_gradients.take(trainer, parameters);
  }

  std::optional<WeightUpdate> update;
  if (updates) {
    std::vector<const at::Tensor*> updated;
    for (const at::Tensor& each : parameters) {
      if (access == Access::kLoad ||
          (state ? state->gradients.of(each) : each.mutable_grad()).defined()) {
        updated.push_back(&each);
      }
    }
    update.emplace(contexts_, self_, trainer, updated, grad_lock.holds_accumulators());
  }
  if (access == Access::kLoad) parameters.clear();

  const auto finish = [&] {
    if (update) update->finish([&](GlobalId other) { return writer->overlapped(other); });
    join_default_streams();
  };
  try {
    state ? with_gradients_in_place(state->gradients, parameters, function) : function();
  } catch (...) {
    finish();  // some parameters may have changed
    throw;
  }
  finish();
}

}  // namespace gradwire
