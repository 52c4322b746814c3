#pragma once

#include <memory>

#include "base/scheduler.h"

namespace gradwire {

/// An event loop with its own thread, for jobs, timers and descriptor readiness. This is the only
/// place that sees Asio, whose headers are slow to compile.
class EventLoop {
 public:
  /// A one-shot readiness notification for a descriptor. For the loop's thread only. It does not
  /// own the descriptor and must be destroyed before that closes, which drops its pending jobs.
  class Watch {
   public:
    Watch(EventLoop& loop, int descriptor);
    ~Watch();

    void when_readable(Job job);
    void when_writable(Job job);

   private:
    struct State;
    std::shared_ptr<State> state_;
  };

  EventLoop();
  ~EventLoop();

  /// These two are thread-safe, and do nothing once the loop has stopped.
  void post(Job job);
  void at(TimePoint when, Job job);

  /// Runs `last` on the loop's thread, joins it and drops all other jobs. Every Watch must be dead
  /// when `last` returns.
  void stop(const Job& last);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradwire
