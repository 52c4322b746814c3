#include "rpc/scope.h"

#include <c10/core/AutogradState.h>

#include <utility>

namespace gradwire {
namespace {

thread_local GlobalId current_context = 0;
thread_local uint32_t current_depth = 0;
thread_local bool had_device_threads = true;

}  // namespace

Scope Scope::current() {
  return {current_context, c10::GradMode::is_enabled(), current_depth};
}

uint32_t Scope::exchange_depth(uint32_t depth) {
  return std::exchange(current_depth, depth);
}

GlobalId Scope::exchange_context(GlobalId context) {
  if ((context == 0) != (current_context == 0)) {
    c10::AutogradState& engine = c10::AutogradState::get_tls_state();
    if (context != 0) had_device_threads = engine.get_multithreading_enabled();
    engine.set_multithreading_enabled(context == 0 && had_device_threads);
  }
  return std::exchange(current_context, context);
}

}  // namespace gradwire
