#pragma once

#include <memory>
#include <optional>

#include "runtime/runtime.h"

namespace gradwire::python {

/// A guard for users' code that continues a call later: a callback, or one step of a coroutine.
/// It enters `scope`. If the scope's context is another worker's, it also holds the ParameterLock
/// for reading, as the call's function did. Needs the GIL, and releases it to take the lock.
class CallbackGuard {
 public:
  explicit CallbackGuard(const CallScope& scope);
  CallbackGuard(const CallbackGuard&) = delete;
  CallbackGuard& operator=(const CallbackGuard&) = delete;
  ~CallbackGuard();

  /// Sets the worker whose lock the guards take. A Python process has one worker at a time.
  static void set_worker(const std::shared_ptr<Runtime>& runtime);

 private:
  const CallScopeGuard scope_;
  std::shared_ptr<Runtime> runtime_;
  std::optional<ParameterLock::Reader> reader_;
};

}  // namespace gradwire::python
