#include "callback_guard.h"

#include "gil.h"

namespace gradwire::python {
namespace {

/// Needs the GIL. Never destroyed, since pool threads may outlive `main`.
std::weak_ptr<Runtime>& worker_of_process() {
  static auto& runtime = *new std::weak_ptr<Runtime>();
  return runtime;
}

}  // namespace

CallbackGuard::CallbackGuard(const CallScope& scope) : scope_(scope) {
  if (scope.context == 0) return;
  runtime_ = worker_of_process().lock();
  if (!runtime_ || runtime_->env().process.inherited()) return;
  const PeerId self = runtime_->peers.self().id;
  const PeerId trainer = creator_of(scope.context);
  // In the second case the callback runs inside a function of the same trainer.
  if (trainer == self || trainer == ParameterLock::Reader::current_trainer(self)) return;
  const WithoutGil released;
  reader_.emplace(runtime_->env().parameter_lock, scope.context, self);
}

CallbackGuard::~CallbackGuard() {
  if (!reader_) return;
  const WithoutGil released;  // an outer reader takes the lock again
  reader_.reset();
}

void CallbackGuard::set_worker(const std::shared_ptr<Runtime>& runtime) {
  worker_of_process() = runtime;
}

}  // namespace gradwire::python
