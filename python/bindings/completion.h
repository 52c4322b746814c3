#pragma once

#include <atomic>
#include <memory>

#include "runtime/runtime.h"
#include "saved_hooks.h"
#include "torch_internals/torch_future.h"

namespace gradwire::python {

/// The native half of a gradwire Future: completes torch's future when its call ends, and waits for
/// it the way gradwire waits. Its methods need the GIL.
///
/// Completing takes the GIL, so a pool thread does it, unless a thread is waiting anyway.
class Completion {
 public:
  /// For a future that a callback or Python completes.
  Completion(std::shared_ptr<Runtime> runtime, py::handle future, CallScope scope = {});

  /// For a future that `call` completes.
  static std::shared_ptr<Completion> of(std::shared_ptr<Runtime> runtime, py::handle future,
                                        std::shared_ptr<Call> call);

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }

  /// That in which the call was made, or in which the callback runs.
  const CallScope& scope() const { return scope_; }

  void wait();
  void succeed(py::object result) const;
  /// Completes the future even under Ctrl-C, which the thread raises afterwards, as it does if
  /// `exception` is Ctrl-C itself.
  void fail(py::handle exception) const;
  bool cancel_if_unsent();

  /// Runs `job` on the thread that completes the future, which may not have the GIL. From now on
  /// that is no waiter, since `job` could block it.
  void when_done(Job job) {
    has_callbacks_ = true;
    future_.when_done(std::move(job));
  }

 private:
  /// The record of which thread will complete the future. The I/O thread sees only this, which
  /// holds nothing of Python's that it would have to free.
  struct CompletionState {
    enum Holder : uint8_t { kNobody, kWaiter, kPool };

    std::atomic<Holder> holder = kNobody;
    /// Keeps the completion alive. It passes to whoever changes `holder` from kNobody.
    std::shared_ptr<Completion> completion;
  };

  struct Events {
    Event completed;
    /// The call has ended, or Python has completed the future ahead of it.
    Event wait_is_over;
  };

  static void post_to_pool(CompletionState& state);
  void wait_and_complete();
  void stop_completing();
  void complete();

  const std::shared_ptr<Runtime> runtime_;
  const TorchFuture future_;
  const CallScope scope_;
  const std::shared_ptr<Events> events_ = std::make_shared<Events>();
  // Both null for a future that Python completes.
  std::shared_ptr<Call> call_;
  std::shared_ptr<CompletionState> state_;
  SavedHooksProbe probe_;       // guarded by the GIL
  bool claimed_ = false;        // guarded by the GIL
  bool has_callbacks_ = false;  // guarded by the GIL
};

}  // namespace gradwire::python
