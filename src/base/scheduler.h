#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "base/clock.h"
#include "base/event.h"

namespace gradwire {

using Job = std::function<void()>;
/// Runs in place of a job that cannot get a thread, under the rules of the I/O thread.
using Refusal = std::function<void(const std::string& reason)>;

enum class Lane : uint8_t {
  /// Work that others wait for: backward passes, completions, freeing. Never waits for a slot.
  kPrompt,
  /// Users' functions, of which only so many run at once.
  kHandler,
};

/// The interface to the clock, timers and threads, which a simulation can replace. Thread-safe.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual TimePoint now() = 0;

  /// Runs `job` on the I/O thread, so it must not block, run user code or free a user's object.
  /// Timers that have not fired when the worker stops are dropped.
  virtual void at(TimePoint when, Job job) = 0;

  /// Runs `job` on a pool thread. Once the worker has stopped, runs it at once.
  virtual void post(Lane lane, Job job) = 0;

  /// Posts the handler of a call that is nested `depth` deep. If threads stay short, runs `refuse`
  /// instead and then drops `job`, both on the I/O thread.
  virtual void post_call(uint32_t /*depth*/, Job&& job, Refusal&& /*refuse*/) {
    post(Lane::kHandler, std::move(job));
  }

  /// Whether `event` was set before `deadline`. A handler gives up its slot meanwhile.
  /// Throws what Embedder::check_interrupt throws, and Error if jobs starve for want of threads.
  virtual bool wait(Event& event, TimePoint deadline) = 0;

  /// The calling thread has made a call that it does not wait for. If it makes many in a row, it
  /// reads the replies here, so that the I/O thread is not woken for each.
  virtual void note_unawaited_call() {}

  /// Whether the calling thread is running a posted job.
  virtual bool is_pool_thread() = 0;
};

}  // namespace gradwire
