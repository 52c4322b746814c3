#include "rpc/scope.h"

#include <utility>

namespace gradwire {
namespace {

thread_local GlobalId current_context = 0;

}  // namespace

Scope Scope::current() {
  return {current_context, c10::GradMode::is_enabled()};
}

GlobalId Scope::exchange_context(GlobalId context) {
  return std::exchange(current_context, context);
}

}  // namespace gradwire
