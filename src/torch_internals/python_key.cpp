#include "torch_internals/python_key.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include <unordered_map>

#include "base/mutex.h"

namespace gradwire {
namespace {

constexpr c10::DispatchKey kPython = c10::DispatchKey::Python;
constexpr c10::DispatchKeySet kAbovePython =
    c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
    (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kPython) | c10::DispatchKeySet(kPython));

struct ShortcutEntry {
  Shortcut shortcut;
  const void* context;
  c10::SafeKernelFunction to_python;
};

struct ShortcutTable {
  torch::Library kernels{torch::Library::IMPL, "aten", kPython, __FILE__, 0};
  Mutex mutex;
  std::unordered_map<c10::OperatorHandle, ShortcutEntry> entries GUARDED_BY(mutex);
};

/// It is never freed, which would undo its registrations under running threads.
ShortcutTable& shortcut_table() {
  static auto& table = *new ShortcutTable();
  return table;
}

void run_on_python_key(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       std::vector<c10::IValue>* stack) {
  ShortcutTable& table = shortcut_table();
  MutexLock lock(table.mutex);
  const ShortcutEntry& entry = table.entries.at(op);
  lock.unlock();
  if (c10::impl::TorchDispatchModeTLS::stack_len() == 0 &&
      stack->size() == op.schema().arguments().size()) {
    const c10::impl::ExcludeDispatchKeyGuard guard(kAbovePython);
    if (entry.shortcut(entry.context, *stack)) return;
  }
  entry.to_python.callBoxed(op, keys, stack);
}

}  // namespace

void add_shortcut(const c10::OperatorHandle& op, Shortcut shortcut, const void* context) {
  if (!op.schema().name().starts_with("aten::") || op.hasKernelForDispatchKey(kPython)) return;
  ShortcutTable& table = shortcut_table();
  const MutexLock lock(table.mutex);
  table.entries.emplace(
      op, ShortcutEntry{shortcut, context, op.getComputedKernelForDispatchKey(kPython)});
  table.kernels.impl(c10::toString(op.operator_name()).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<run_on_python_key>());
}

}  // namespace gradwire
