#include "completion.h"

#include <optional>

#include "devices.h"
#include "errors.h"
#include "hooks.h"
#include "host.h"
#include "interrupts.h"
#include "rpc/call_wait.h"
#include "values.h"
#include "waits.h"

namespace gradwire::python {

Completion::Completion(std::shared_ptr<Runtime> runtime, py::handle future, Scope scope)
    : runtime_(std::move(runtime)), future_(future), scope_(scope) {
  future_.when_done([events = events_] {
    events->completed.set();
    events->wait_is_over.set();
  });
}

std::shared_ptr<Completion> Completion::of(std::shared_ptr<Runtime> runtime, py::handle future,
                                           std::shared_ptr<Call> call) {
  auto self = std::make_shared<Completion>(std::move(runtime), future, call->scope);
  self->call_ = std::move(call);
  self->probe_ = SavedHooksProbe::of_this_thread();
  self->duty_ = std::make_shared<Duty>();
  if (self->call_->done().is_set() && self->call_->failure()) {
    // This worker may have stopped, and its pool with it.
    self->duty_->holder = Duty::kWaiter;
    self->complete();
    return self;
  }
  self->duty_->completion = self;
  self->call_->when_done([duty = self->duty_, events = self->events_] {
    hand_to_pool(*duty);
    events->wait_is_over.set();
  });
  return self;
}

void Completion::hand_to_pool(Duty& duty) {
  Duty::Holder expected = Duty::kNobody;
  if (!duty.holder.compare_exchange_strong(expected, Duty::kPool)) return;
  const std::shared_ptr<Runtime> runtime = duty.completion->runtime_;
  const Scope scope = duty.completion->call_->scope;
  GilQueue& queue = static_cast<PythonHost&>(runtime->env().host).gil_queue;
  queue.post(runtime->calls, scope, [self = std::move(duty.completion)]() mutable {
    std::exchange(self, nullptr)->complete();
  });
}

void Completion::wait() {
  std::optional<CallWait> shown;
  if (call_ && !runtime_->env().process.inherited()) {
    shown.emplace(runtime_->env(), runtime_->peers, *call_);
  }
  if (events_->completed.is_set()) return;
  if (call_ && !has_callbacks_) {
    Duty::Holder expected = Duty::kNobody;
    if (duty_->holder.compare_exchange_strong(expected, Duty::kWaiter)) wait_on_duty();
    if (call_->done().is_set()) {
      const ScopeGuard scope(call_->scope);
      complete();
    }
  }
  wait_for(*runtime_, events_->completed);
}

void Completion::wait_on_duty() {
  try {
    wait_for(*runtime_, events_->wait_is_over);
  } catch (...) {
    give_up_duty();
    throw;
  }
  if (call_->done().is_set()) {
    duty_->completion.reset();
  } else {
    give_up_duty();
  }
}

void Completion::give_up_duty() {
  duty_->holder = Duty::kNobody;
  if (call_->done().is_set()) hand_to_pool(*duty_);
}

void Completion::complete() {
  if (std::exchange(claimed_, true) || future_.is_done()) return;
  if (call_->failure()) {
    future_.set_error(
        std::make_exception_ptr(StoredFailure(*call_->failure(), {call_, &call_->unheard})));
    return;
  }
  py::object result = py::none();
  OnRead on_read;
  try {
    // The reply to a creation says only that the value exists.
    if (call_->request.service != Request::Service::kCreate) {
      const Payload reply = reply_of(*runtime_, *call_);
      std::exchange(probe_, {}).attach_to(reply);
      result = decode(reply);
      on_read = on_read_of_reply(reply);
    }
  } catch (const std::exception&) {
    return fail(to_exception(std::current_exception()));
  }
  // Unpickling lets other threads run, and one may have completed the future.
  if (!future_.is_done()) future_.set_result(std::move(result), std::move(on_read));
}

void Completion::succeed(py::object result) const {
  OnRead on_read = on_read_of_value(result);
  future_.set_result(std::move(result), std::move(on_read));
}

void Completion::fail(py::handle exception) const {
  DeferredInterrupt interrupt;
  const bool is_interrupt = interrupt.keep(exception);
  auto error = py::reinterpret_borrow<py::object>(exception);
  try {
    error = call(hooks().as_runtime_error, exception);
  } catch (const py::error_already_set& second) {
    interrupt.keep(second.value());
  }
  Failure failure = describe(error);
  if (future_.is_done()) return;
  auto unheard = std::make_shared<Unheard>();
  if (is_interrupt || runtime_->peers.is_stopping()) unheard->hear();
  unheard->hold(runtime_->env(), call_ ? "the result of a call" : "a future's callback",
                failure.message);
  future_.set_error(std::make_exception_ptr(StoredFailure(std::move(failure), std::move(unheard))));
}

bool Completion::cancel_if_unsent() {
  return call_ && !runtime_->env().process.inherited() && runtime_->calls.cancel_if_unsent(*call_);
}

}  // namespace gradwire::python
