#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "base/mutex.h"
#include "base/scheduler.h"

namespace gradwire::simulation {

/// Cooperative threads for jobs that block, as a backward pass does. Each runs only while the
/// thread that started or resumed it waits, so the simulation stays as repeatable as on one thread.
class Fibers {
 public:
  /// Returns when `job` has ended or waits. Every job must end before this object does.
  void start(Job job);
  /// Runs on the jobs whose wait is over.
  void resume();

  /// Whether the calling thread runs a job. Only then may it wait.
  static bool is_inside() { return current != nullptr; }
  static void wait(std::function<bool()> is_over);

 private:
  struct Fiber {
    std::thread thread;
    /// Empty while it runs, and once it has ended.
    std::function<bool()> is_over;
    Mutex mutex;
    std::condition_variable changed;
    bool has_turn GUARDED_BY(mutex) = false;  // whoever has the turn owns the rest

    void set_turn(bool turn);
    void await_turn(bool turn);
  };

  void run(std::list<Fiber>::iterator fiber);

  static inline thread_local Fiber* current = nullptr;
  std::list<Fiber> fibers_;
};

}  // namespace gradwire::simulation
