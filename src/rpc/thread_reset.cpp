#include "rpc/thread_reset.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <atomic>

#include "device/streams.h"
#include "rpc/autocast.h"

namespace gradwire {
namespace {

std::atomic<void (*)()> forget_default_device = nullptr;

/// Dropping a Python object takes the GIL, so this looks before it changes anything.
void drop_python_modes() {
  using FunctionModes = at::impl::PythonTorchFunctionTLS;
  using DispatchModes = c10::impl::TorchDispatchModeTLS;
  using SavedHooks = at::SavedTensorDefaultHooks;
  if (FunctionModes::stack_len() > 0) {
    if (const auto forget = forget_default_device.load()) forget();
    FunctionModes::set_state({});
  }
  FunctionModes::set_disabled_state(at::impl::ENABLED);
  if (DispatchModes::stack_len() > 0) DispatchModes::set_state({});
  if (!SavedHooks::get_tls_state().stack.empty() || !SavedHooks::is_enabled()) {
    SavedHooks::set_tls_state({});
  }
}

const Autocast& initial_autocast() {
  thread_local const Autocast initial = Autocast::current_in_full();
  return initial;
}

}  // namespace

ThreadReset::ThreadReset(const Environment& env, const Peers& peers)
    : active_(!peers.is_stopping() && env.scheduler.is_pool_thread()) {
  if (active_) initial_autocast();
}

ThreadReset::~ThreadReset() {
  if (!active_) return;
  drop_python_modes();
  close_autocast_blocks();
  initial_autocast().restore_in_full();
  c10::AutogradState::set_tls_state({/*grad_mode=*/true, /*inference_mode=*/false,
                                     /*fw_grad_mode=*/true, /*multithreading_enabled=*/true});
  c10::impl::_force_tls_local_dispatch_key_set(c10::impl::PODLocalDispatchKeySet{});
  reset_device_and_streams();
}

void ThreadReset::before_dropping_function_modes(void (*forget)()) {
  forget_default_device = forget;
}

}  // namespace gradwire
