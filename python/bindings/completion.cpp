#include "completion.h"

#include <optional>

#include "devices.h"
#include "embedder.h"
#include "errors.h"
#include "hooks.h"
#include "interrupts.h"
#include "rpc/call_wait.h"
#include "values.h"
#include "waits.h"

namespace gradwire::python {

Completion::Completion(std::shared_ptr<Runtime> runtime, py::handle future, CallScope scope)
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
  if (self->call_->request.service != Request::Service::kCreate) {
    self->probe_ = SavedHooksProbe::of_this_thread();
  }
  self->state_ = std::make_shared<CompletionState>();
  if (self->call_->done().is_set() && self->call_->failure()) {
    // This worker may have stopped, and its pool with it.
    self->state_->holder = CompletionState::kWaiter;
    self->complete();
    return self;
  }
  self->state_->completion = self;
  self->call_->when_done([state = self->state_, events = self->events_] {
    post_to_pool(*state);
    events->wait_is_over.set();
  });
  return self;
}

void Completion::post_to_pool(CompletionState& state) {
  CompletionState::Holder expected = CompletionState::kNobody;
  if (!state.holder.compare_exchange_strong(expected, CompletionState::kPool)) return;
  const std::shared_ptr<Runtime> runtime = state.completion->runtime_;
  const CallScope scope = state.completion->call_->scope;
  GilQueue& queue = static_cast<PythonEmbedder&>(runtime->env().embedder).gil_queue;
  queue.post(runtime->server, scope, [self = std::move(state.completion)]() mutable {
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
    CompletionState::Holder expected = CompletionState::kNobody;
    if (state_->holder.compare_exchange_strong(expected, CompletionState::kWaiter))
      wait_and_complete();
    if (call_->done().is_set()) {
      const CallScopeGuard scope(call_->scope);
      complete();
    }
  }
  wait_for(*runtime_, events_->completed);
}

void Completion::wait_and_complete() {
  try {
    wait_for(*runtime_, events_->wait_is_over);
  } catch (...) {
    stop_completing();
    throw;
  }
  if (call_->done().is_set()) {
    state_->completion.reset();
  } else {
    stop_completing();
  }
}

void Completion::stop_completing() {
  state_->holder = CompletionState::kNobody;
  if (call_->done().is_set()) post_to_pool(*state_);
}

void Completion::complete() {
  if (std::exchange(claimed_, true) || future_.is_done()) return;
  if (call_->failure()) {
    future_.set_error(
        std::make_exception_ptr(StoredFailure(*call_->failure(), {call_, &call_->unobserved})));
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
  auto unobserved = std::make_shared<UnobservedError>();
  if (is_interrupt || runtime_->peers.is_stopping()) unobserved->mark_observed();
  unobserved->hold(runtime_->env(), call_ ? "the result of a call" : "a future's callback",
                   failure.message);
  future_.set_error(
      std::make_exception_ptr(StoredFailure(std::move(failure), std::move(unobserved))));
}

bool Completion::cancel_if_unsent() {
  return call_ && !runtime_->env().process.inherited() && runtime_->client.cancel_if_unsent(*call_);
}

}  // namespace gradwire::python
