#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <functional>
#include <optional>

/// torch's thread-local modes, and the node that a thread runs in a backward pass.
///
/// Assumes that a new thread excludes exactly autocast's dispatch keys; that the forward of a
/// custom Python Function turns forward-mode gradients off, and `no_grad` does not; and that a node
/// keeps the profiler's id of the thread that made it.
namespace gradwire {

/// For every type of device.
inline bool is_autocast_off() {
  return c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(c10::default_excluded_set);
}

bool is_in_custom_function_forward();

/// Sets whether this thread's backward passes may use the engine's device threads. Returns the
/// earlier setting.
bool exchange_device_threads_enabled(bool enabled);

/// Whether a Python `__torch_function__` mode is active, such as the default device.
bool has_function_modes();

/// Gives this thread the autograd modes, dispatch keys, Python modes and saved-tensor hooks of a
/// new thread. Takes the GIL only if there is a Python object to drop.
void reset_thread_modes();

/// Copies all that `reset_thread_modes` sets. The result sets it on the thread that calls it.
std::function<void()> save_thread_modes();

/// What a checkpoint needs to know of the node that a thread is running.
struct RunningNodeInfo {
  /// The `torch_thread_id` of the thread that made the node.
  uint64_t forward_thread;
  bool retains_graph;
};
/// Empty outside a backward pass.
std::optional<RunningNodeInfo> running_node_info();

/// Whether that node is a reentrant checkpoint's, going by its class name. May take the GIL.
bool is_running_reentrant_checkpoint();

/// Never 0.
uint64_t torch_thread_id();

}  // namespace gradwire
