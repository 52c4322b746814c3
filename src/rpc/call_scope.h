#pragma once

#include <c10/core/GradMode.h>

#include <optional>

#include "base/ids.h"
#include "rpc/autocast.h"
#include "rpc/checkpoint.h"

namespace gradwire {

/// The thread-local state that a call inherits from the thread that makes it.
struct CallScope {
  /// The autograd context, or 0.
  GlobalId context = 0;
  bool grad_enabled = true;
  /// How many calls the thread's work is nested in. The callee's pool reserves threads by depth.
  uint32_t depth = 0;

  struct Modes {
    Autocast autocast;
    CheckpointState checkpoint;
  };
  /// If this is empty, a thread that enters the scope keeps its own.
  std::optional<Modes> modes = std::nullopt;

  static CallScope current();
  /// The same as `current().context`, at less cost.
  static GlobalId current_context();
  /// This thread's depth and modes, in `context` and with gradients.
  static CallScope with_context(GlobalId context);
  /// For a callback that this thread adds to the future of a call made in `call`: this thread's
  /// scope, but with the call's context and grad mode if this thread has no context and
  /// the call's is not implicit.
  static CallScope for_callback(const CallScope& call);

  /// Sets this thread's context and returns the one before.
  ///
  /// Inside a context, torch's engine runs an accelerator's nodes on this thread too. Its device
  /// threads would be in no context, so the calls of hooks and checkpoints would go unrecorded.
  static GlobalId exchange_context(GlobalId context);
  static uint32_t exchange_depth(uint32_t depth);
};

/// A guard that puts this thread into a CallScope. A caller's grad mode counts only inside a
/// context: outside one, programs expect their functions to run with gradients, as in PyTorch.
class CallScopeGuard {
 public:
  explicit CallScopeGuard(const CallScope& scope);
  CallScopeGuard(const CallScopeGuard&) = delete;
  CallScopeGuard& operator=(const CallScopeGuard&) = delete;
  ~CallScopeGuard();

 private:
  const GlobalId context_before_;
  const uint32_t depth_before_;
  const c10::AutoGradMode grad_mode_;
  std::optional<AutocastGuard> autocast_;
  std::optional<CheckpointGuard> checkpoint_;
};

}  // namespace gradwire
