#include "completion.h"

#include "errors.h"
#include "hooks.h"
#include "waits.h"

namespace gradwire::python {

Completion::Completion(std::shared_ptr<Runtime> runtime, py::handle future)
    : runtime_(std::move(runtime)), future_(future) {
  future_.when_done([completed = completed_] { completed->set(); });
}

std::shared_ptr<Completion> Completion::of(std::shared_ptr<Runtime> runtime, py::handle future,
                                           std::shared_ptr<Call> call) {
  auto self = std::make_shared<Completion>(std::move(runtime), future);
  self->call_ = std::move(call);
  self->duty_ = std::make_shared<Duty>();
  self->duty_->completion = self;
  self->call_->when_done([duty = self->duty_] { hand_to_pool(*duty); });
  return self;
}

void Completion::hand_to_pool(Duty& duty) {
  Duty::Holder expected = Duty::kNobody;
  if (!duty.holder.compare_exchange_strong(expected, Duty::kPool)) return;
  const std::shared_ptr<Runtime> runtime = duty.completion->runtime_;
  const Scope scope = duty.completion->call_->scope;
  runtime->calls.post(scope, [self = std::move(duty.completion)]() mutable {
    const WithGil gil;
    std::exchange(self, nullptr)->complete();
  });
}

void Completion::wait() {
  if (call_ && !has_callbacks_) {
    Duty::Holder expected = Duty::kNobody;
    if (duty_->holder.compare_exchange_strong(expected, Duty::kWaiter)) {
      try {
        wait_for(*runtime_, call_->done());
      } catch (...) {
        duty_->holder = Duty::kNobody;
        if (call_->done().is_set()) hand_to_pool(*duty_);
        throw;
      }
      duty_->completion.reset();
    }
    if (call_->done().is_set()) {
      const ScopeGuard scope(call_->scope);
      complete();
    }
  }
  wait_for(*runtime_, *completed_);
}

void Completion::complete() {
  if (std::exchange(claimed_, true) || future_.is_done()) return;
  if (call_->failure()) {
    future_.set_error(std::make_exception_ptr(StoredFailure(*call_->failure())));
    return;
  }
  py::object result = py::none();
  try {
    // The reply to a creation says only that the value exists.
    if (call_->request.service != Request::Service::kCreate) result = result_of(*runtime_, *call_);
  } catch (const std::exception&) {
    fail(to_exception(std::current_exception()));
    return;
  }
  future_.set_result(std::move(result));
}

void Completion::fail(py::handle exception) const {
  Failure failure = describe(call(hooks().as_runtime_error, exception));
  future_.set_error(std::make_exception_ptr(StoredFailure(std::move(failure))));
}

bool Completion::cancel_if_unsent() {
  return call_ && !runtime_->env().process.inherited() && runtime_->calls.cancel_if_unsent(*call_);
}

}  // namespace gradwire::python
