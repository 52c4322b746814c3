#include "callbacks.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <deque>
#include <memory>
#include <utility>

#include "callback_guard.h"
#include "device/streams.h"
#include "errors.h"
#include "interrupts.h"

namespace gradwire::python {
namespace {

/// Completing a future runs its callbacks, which complete those from `then`, and so on. Beyond this
/// depth the outermost completion takes over, so that a long chain does not exhaust the stack.
constexpr int kDeepestChain = 16;

struct Chain {
  int depth = 0;
  std::deque<Job>* postponed = nullptr;  // belongs to the outermost completion
};
thread_local Chain current_chain;

/// Runs `job`, and logs what it throws unless that is Ctrl-C.
void run_logged(const Job& job) {
  DeferredInterrupt interrupt;
  try {
    job();
  } catch (const std::exception&) {
    const py::object error = to_exception(std::current_exception());
    if (interrupt.keep(error)) return;
    try {
      const py::object logger = call(py::module_::import("logging").attr("getLogger"), "gradwire");
      call_with(logger.attr("error"), py::make_tuple("a future's callback failed"),
                py::dict(py::arg("exc_info") = error));
    } catch (const py::error_already_set& unlogged) {
      interrupt.keep(unlogged.value());
    }
  }
}

void complete_in_chain(Job complete) {
  if (current_chain.depth == kDeepestChain) {
    current_chain.postponed->push_back(std::move(complete));
    return;
  }
  const auto restore = c10::make_scope_exit([before = current_chain] { current_chain = before; });
  if (++current_chain.depth > 1) return run_logged(complete);
  std::deque<Job> postponed;
  current_chain.postponed = &postponed;
  run_logged(complete);
  for (; !postponed.empty(); postponed.pop_front()) run_logged(postponed.front());
}

/// The user's code may wait for a chain of its own, and so runs outside the current one.
py::object call_outside_chain(const py::object& callback, const py::object& future) {
  const auto restore =
      c10::make_scope_exit([before = std::exchange(current_chain, {})] { current_chain = before; });
  return call(callback, future);
}

/// `job` runs with the GIL, in `scope` and on the streams that are current now.
void when_done(Completion& completion, const CallScope& scope, Job job) {
  completion.when_done([scope, streams = current_streams(), job = std::move(job)] {
    const WithGil gil;
    run_logged([&] {
      const CallbackGuard scope_guard(scope);
      const c10::MultiStreamGuard stream_guard(streams);
      job();
    });
  });
}

void run_and_complete(const py::object& callback, const py::object& future,
                      const std::shared_ptr<Completion>& child) {
  Job complete;
  try {
    auto result = std::make_shared<GilSafeObject>(call_outside_chain(callback, future));
    complete = [child, result = std::move(result), streams = current_streams()] {
      const c10::MultiStreamGuard stream_guard(streams);
      child->succeed(result->get());
    };
  } catch (const std::exception&) {
    complete = [child, error = std::make_shared<GilSafeObject>(
                           to_exception(std::current_exception()))] { child->fail(error->get()); };
  }
  complete_in_chain(std::move(complete));
}

}  // namespace

void add_done_callback(Completion& completion, py::object future, py::object callback) {
  when_done(completion, CallScope::for_callback(completion.scope()),
            [future = std::make_shared<GilSafeObject>(std::move(future)),
             callback = std::make_shared<GilSafeObject>(std::move(callback))] {
              call_outside_chain(callback->get(), future->get());
            });
}

void then(Completion& completion, py::object future, py::object callback, py::object child) {
  const CallScope scope = CallScope::for_callback(completion.scope());
  auto child_completion = std::make_shared<Completion>(completion.runtime(), child, scope);
  child.attr("_completion") = child_completion;
  child.attr("_parent") = future;
  when_done(completion, scope,
            [future = std::make_shared<GilSafeObject>(std::move(future)),
             callback = std::make_shared<GilSafeObject>(std::move(callback)),
             child = std::make_shared<GilSafeObject>(std::move(child)),
             child_completion = std::move(child_completion)] {
              child->get().attr("_parent") = py::none();
              run_and_complete(callback->get(), future->get(), child_completion);
            });
}

}  // namespace gradwire::python
