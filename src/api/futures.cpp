#include "api/futures.h"

#include <c10/core/StreamGuard.h>

#include <exception>
#include <mutex>

#include "base/text.h"
#include "base/unobserved_error.h"
#include "rpc/call_wait.h"
#include "runtime/boxed_object.h"

namespace gradwire {
namespace {

using detail::Box;
using detail::FutureState;

/// A result, or what was thrown instead.
class Outcome {
 public:
  Outcome() = default;
  explicit Outcome(const std::function<Box()>& produce) {
    try {
      result_ = produce();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  Box get() const {
    if (error_) std::rethrow_exception(error_);
    return result_;
  }

  const std::exception_ptr& error() const { return error_; }

 private:
  Box result_;
  std::exception_ptr error_;
};

/// A promise of what a callback from `then` returns or throws.
struct Continuation : Promise<Outcome> {
  UnobservedError unobserved;
  StreamSync stream_sync;
};

/// A future over a Promise, which a subclass knows how to read.
template <class Source>
class Waitable : public FutureState {
 public:
  Waitable(std::shared_ptr<Runtime> runtime, std::shared_ptr<Source> source, CallScope scope)
      : runtime_(std::move(runtime)), source_(std::move(source)), scope_(scope) {}

  bool ready() final { return source_->done().is_set(); }
  std::shared_ptr<FutureState> then(std::function<Box()> callback) final;

 protected:
  Runtime& runtime() const { return *runtime_; }
  Source& source() const { return *source_; }

  void wait() const {
    runtime_->env().refuse_if_inherited();
    runtime_->env().scheduler.wait(source_->done(), kNever);
  }

 private:
  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<Source> source_;
  const CallScope scope_;
};

class CallFuture final : public Waitable<Call> {
 public:
  using Waitable::Waitable;

  Box get() override {
    runtime().env().refuse_if_inherited();
    const CallWait shown(runtime().env(), runtime().peers, source());
    wait();
    if (source().failure()) {
      source().unobserved.mark_observed();
      source().failure()->raise();
    }
    std::call_once(opened_, [this] {
      reply_ = Outcome([this] {
        const Payload payload = runtime().codec.open(std::move(source().value()));
        on_devices_ = on_accelerators(payload.tensors);
        return Box::of(from_payload(payload));
      });
    });
    for (const at::Tensor& tensor : on_devices_) record_current_stream(tensor);
    return reply_.get();
  }

  [[noreturn]] void explain(const Error& error) override {
    throw Error(concat("the result of ", source().request.describe(), " on worker '",
                       runtime().peers.member(source().callee).name, "': ", error.what()));
  }

 private:
  std::once_flag opened_;
  Outcome reply_;
  std::vector<at::Tensor> on_devices_;
};

class CallbackFuture final : public Waitable<Continuation> {
 public:
  using Waitable::Waitable;

  Box get() override {
    wait();
    source().unobserved.mark_observed();
    Box result = source().value().get();
    source().stream_sync.wait([&] { return to_payload(result.encode()).tensors; });
    return result;
  }

  [[noreturn]] void explain(const Error& error) override { throw Error(error.what()); }
};

template <class Source>
std::shared_ptr<FutureState> Waitable<Source>::then(std::function<Box()> callback) {
  runtime_->env().refuse_if_inherited();
  const CallScope scope = CallScope::for_callback(scope_);
  auto next = std::make_shared<Continuation>();
  // Moved on whole, so that the user's objects are never dropped on the I/O thread.
  const auto job =
      std::make_shared<Job>([runtime = runtime_.get(), next, callback = std::move(callback),
                             streams = current_streams()] {
        Outcome outcome([&] {
          const c10::MultiStreamGuard guard(streams);
          Box result = callback();
          next->stream_sync.record();
          return result;
        });
        if (outcome.error() && !runtime->peers.is_stopping()) {
          const Environment& env = runtime->env();
          next->unobserved.hold(env, "a future's callback",
                                env.embedder.describe(outcome.error()).message);
        }
        next->succeed(std::move(outcome));
      });
  source_->when_done([runtime = runtime_.get(), scope, job] {
    runtime->server.post(scope, std::exchange(*job, nullptr));
  });
  return std::make_shared<CallbackFuture>(runtime_, std::move(next), scope);
}

}  // namespace

std::shared_ptr<FutureState> future_of(std::shared_ptr<Runtime> runtime,
                                       std::shared_ptr<Call> call) {
  const CallScope scope = call->scope;
  return std::make_shared<CallFuture>(std::move(runtime), std::move(call), scope);
}

std::shared_ptr<FutureState> call_by_name(std::shared_ptr<Runtime> runtime, PeerId callee,
                                          const std::string& function, Value::List arguments,
                                          std::optional<Timeout> timeout) {
  Request request{.function = function};
  const ProfilerRange range(ProfilerRange::Verb::kAsync, request, runtime->peers, callee);
  std::shared_ptr<Call> call = runtime->client.start(callee, std::move(request),
                                                     to_payload({std::move(arguments)}), timeout);
  return future_of(std::move(runtime), std::move(call));
}

}  // namespace gradwire
