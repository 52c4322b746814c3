#include "rpc/checkpoint.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/engine.h>

#include <utility>

#include "rpc/draw_log.h"
#include "torch_internals/generators.h"

namespace gradwire {
namespace {

thread_local CheckpointState inherited_checkpoint;

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

CheckpointPhase phase_in_backward(const torch::autograd::Node& node) {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  // A forward under inference mode is not recorded, and must not pass for a hook here.
  if (state.get_inference_mode()) return CheckpointPhase::kRecompute;
  if (!state.get_grad_mode()) return CheckpointPhase::kBackward;
  const bool reentrant = !has_saved_tensor_hooks() || node.name() == "CheckpointFunctionBackward";
  return reentrant ? CheckpointPhase::kReentrant : CheckpointPhase::kRecompute;
}

}  // namespace

bool is_in_checkpoint_forward() {
  // A custom Function's forward, unlike `no_grad`, also turns off forward-mode gradients.
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return has_saved_tensor_hooks() || (!state.get_fw_grad_mode() && !state.get_inference_mode());
}

CheckpointState CheckpointState::current() {
  CheckpointState state = inherited_checkpoint;
  if (const auto node = torch::autograd::get_current_node()) {
    state.phase = phase_in_backward(*node);
    state.retained = torch::autograd::get_current_graph_task_keep_graph();
    state.forward_thread = node->thread_id();
  } else if (is_in_checkpoint_forward()) {
    if (state.phase == CheckpointPhase::kNone) state.phase = CheckpointPhase::kForward;
    state.forward_thread = at::RecordFunction::currentThreadId();
  }
  return state;
}

CheckpointGuard::CheckpointGuard(const CheckpointState& state)
    : before_(std::exchange(inherited_checkpoint, state)),
      watch_(state.log == 0 ? 0 : DrawLog::start_watching()) {}

CheckpointGuard::~CheckpointGuard() {
  if (watch_ != 0) DrawLog::stop_watching(watch_);
  inherited_checkpoint = before_;
}

uint64_t inherited_draw_log() {
  return inherited_checkpoint.log;
}

CheckpointTag CheckpointState::tag_call(PeerId callee, std::string_view function) const {
  if (phase == CheckpointPhase::kNone) return {};
  // With a step of its own for each thread and function, a call that comes between two others in
  // only one of the runs leads to unknown keys, and so to an error, not to another call's key.
  const uint64_t salt = c10::twang_mix64(c10::get_hash(forward_thread, callee, function));
  const auto step = static_cast<uint32_t>(salt) | 1;
  const uint64_t counter = advance_generator_counter(step);
  NestedCall call{.counter = counter, .step = step, .key = counter ^ salt};
  if (const std::shared_ptr<DrawLog> inbound = DrawLog::find(log)) {
    const NestedCall first = inbound->note_call(call);
    // The generator has been rewound if this is the process of the checkpoint itself.
    if (first.counter == counter && first.step != step)
      advance_generator_counter(first.step - step);
    call = first;
  }
  return {phase, retained, call.key};
}

}  // namespace gradwire
