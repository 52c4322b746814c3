#pragma once

#include "base/environment.h"
#include "cluster/peers.h"

namespace gradwire {

/// A guard around a job that runs users' code. Its end gives the pool thread the torch settings of
/// a new thread: grad and inference mode, autocast, the default device, function and dispatch
/// modes, saved-tensor hooks, and the accelerator's current device and streams. So what one
/// function leaves set holds for no later one. The profiler stays, since one call may start it for
/// others.
class ThreadReset {
 public:
  ThreadReset(const Environment& env, const Peers& peers);
  ThreadReset(const ThreadReset&) = delete;
  ThreadReset& operator=(const ThreadReset&) = delete;
  ~ThreadReset();

  /// `forget` is called before a thread's function modes are dropped, and must not throw. The
  /// default device is such a mode, of which Python keeps a record of its own.
  static void before_dropping_function_modes(void (*forget)());

 private:
  /// False once the worker stops, when a job may run inside the code that posted it.
  const bool active_;
};

}  // namespace gradwire
