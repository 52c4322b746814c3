#include "torch_internals/operator_hook.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

namespace gradwire {
namespace {

constexpr c10::DispatchKey kHookKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local OperatorHook* current_hook = nullptr;

void run_hooked(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                std::vector<c10::IValue>* stack) {
  if (current_hook != nullptr) current_hook->before_stateful_operator(op.schema(), *stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kHookKey), stack);
}

bool is_stateful(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::native_batch_norm" ||
         (schema.name().starts_with("aten::") && schema.argumentIndexWithName("generator") &&
          !schema.argumentIndexWithName("device"));
}

/// The libraries are never freed, which would undo their registrations under running threads.
bool register_hook_kernels() {
  static auto& fallback = *new torch::Library(torch::Library::IMPL, "_", kHookKey, __FILE__, 0);
  static auto& kernels = *new torch::Library(torch::Library::IMPL, "aten", kHookKey, __FILE__, 0);
  fallback.fallback(torch::CppFunction::makeFallthrough());
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name); op && is_stateful(op->schema())) {
      kernels.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<run_hooked>());
    }
  }
  return true;
}

}  // namespace

OperatorHook::OperatorHook() {
  [[maybe_unused]] static const bool kRegistered = register_hook_kernels();
  current_hook = this;
  c10::impl::tls_set_dispatch_key_included(kHookKey, true);
}

OperatorHook::~OperatorHook() {
  c10::impl::tls_set_dispatch_key_included(kHookKey, false);
  current_hook = nullptr;
}

}  // namespace gradwire
