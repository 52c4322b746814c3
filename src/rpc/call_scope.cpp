#include "rpc/call_scope.h"

#include <algorithm>
#include <utility>

#include "torch_internals/thread_modes.h"

namespace gradwire {
namespace {

thread_local GlobalId thread_context = 0;
thread_local uint32_t thread_depth = 0;
thread_local bool had_device_threads = true;

}  // namespace

CallScope CallScope::current() {
  return {thread_context, c10::GradMode::is_enabled(), thread_depth,
          Modes{Autocast::current(), CheckpointState::current()}};
}

GlobalId CallScope::current_context() {
  return thread_context;
}

CallScope CallScope::with_context(GlobalId context) {
  return {context, true, thread_depth};
}

CallScope CallScope::for_callback(const CallScope& call) {
  CallScope scope = current();
  scope.depth = std::max(scope.depth, call.depth);
  if (scope.context == 0 && !is_implicit(call.context)) {
    scope.context = call.context;
    scope.grad_enabled = call.grad_enabled;
  }
  return scope;
}

uint32_t CallScope::exchange_depth(uint32_t depth) {
  return std::exchange(thread_depth, depth);
}

GlobalId CallScope::exchange_context(GlobalId context) {
  if ((context == 0) != (thread_context == 0)) {
    const bool before = exchange_device_threads_enabled(context == 0 && had_device_threads);
    if (context != 0) had_device_threads = before;
  }
  return std::exchange(thread_context, context);
}

CallScopeGuard::CallScopeGuard(const CallScope& scope)
    : context_before_(CallScope::exchange_context(scope.context)),
      depth_before_(CallScope::exchange_depth(scope.depth)),
      grad_mode_(scope.context == 0 || scope.grad_enabled) {
  if (!scope.modes) return;
  autocast_.emplace(scope.modes->autocast);
  checkpoint_.emplace(scope.modes->checkpoint);
}

CallScopeGuard::~CallScopeGuard() {
  CallScope::exchange_depth(depth_before_);
  CallScope::exchange_context(context_before_);
}

}  // namespace gradwire
