#include "torch_internals/thread_modes.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>

namespace gradwire {
namespace {

using FunctionModes = at::impl::PythonTorchFunctionTLS;
using DispatchModes = c10::impl::TorchDispatchModeTLS;
using DefaultSavedHooks = at::SavedTensorDefaultHooks;

}  // namespace

bool is_in_custom_function_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

bool exchange_device_threads_enabled(bool enabled) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const bool before = state.get_multithreading_enabled();
  state.set_multithreading_enabled(enabled);
  return before;
}

bool has_function_modes() {
  return FunctionModes::stack_len() > 0;
}

void reset_thread_modes() {
  if (has_function_modes()) FunctionModes::set_state({});
  FunctionModes::set_disabled_state(at::impl::ENABLED);
  if (DispatchModes::stack_len() > 0) DispatchModes::set_state({});
  const auto& hooks = DefaultSavedHooks::get_tls_state();
  if (!hooks.stack.empty() || hooks.disabled_error_message) DefaultSavedHooks::set_tls_state({});
  c10::AutogradState::set_tls_state({/*grad_mode=*/true, /*inference_mode=*/false,
                                     /*fw_grad_mode=*/true, /*multithreading_enabled=*/true});
  c10::impl::_force_tls_local_dispatch_key_set(c10::impl::PODLocalDispatchKeySet{});
}

std::function<void()> save_thread_modes() {
  return
      [functions = FunctionModes::get_state(), dispatch = DispatchModes::get_state(),
       hooks = DefaultSavedHooks::get_tls_state(), autograd = c10::AutogradState::get_tls_state(),
       keys = c10::impl::tls_local_dispatch_key_set()] {
        FunctionModes::set_state(functions);
        DispatchModes::set_state(dispatch);
        DefaultSavedHooks::set_tls_state(hooks);
        c10::AutogradState::set_tls_state(autograd);
        c10::impl::_force_tls_local_dispatch_key_set(keys);
      };
}

std::optional<RunningNodeInfo> running_node_info() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return std::nullopt;
  return RunningNodeInfo{node->thread_id(), torch::autograd::get_current_graph_task_keep_graph()};
}

bool is_running_reentrant_checkpoint() {
  const auto node = torch::autograd::get_current_node();
  return node && node->name() == "CheckpointFunctionBackward";
}

uint64_t torch_thread_id() {
  return at::RecordFunction::currentThreadId();
}

}  // namespace gradwire
