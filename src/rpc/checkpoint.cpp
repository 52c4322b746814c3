#include "rpc/checkpoint.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>

#include <utility>

#include "rpc/draw_log.h"
#include "torch_internals/default_hooks.h"
#include "torch_internals/generators.h"
#include "torch_internals/thread_modes.h"

namespace gradwire {
namespace {

thread_local CheckpointState inherited_checkpoint;

CheckpointPhase phase_in_backward() {
  // A forward under inference mode is not recorded, and must not pass for a hook here.
  if (c10::InferenceMode::is_enabled()) return CheckpointPhase::kRecompute;
  if (!c10::GradMode::is_enabled()) return CheckpointPhase::kBackward;
  const bool reentrant = !has_default_saved_hooks() || is_running_reentrant_checkpoint();
  return reentrant ? CheckpointPhase::kReentrant : CheckpointPhase::kRecompute;
}

}  // namespace

bool is_in_checkpoint_forward() {
  return has_default_saved_hooks() || is_in_custom_function_forward();
}

CheckpointState CheckpointState::current() {
  CheckpointState state = inherited_checkpoint;
  if (const std::optional<RunningNodeInfo> node = running_node_info()) {
    state.phase = phase_in_backward();
    state.retained = node->retains_graph;
    state.forward_thread = node->forward_thread;
  } else if (is_in_checkpoint_forward()) {
    if (state.phase == CheckpointPhase::kNone) state.phase = CheckpointPhase::kForward;
    state.forward_thread = torch_thread_id();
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
