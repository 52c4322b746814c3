#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/host.h"
#include "base/scheduler.h"
#include "base/spinner.h"

namespace gradwire {

/// Runs jobs on as few threads as keep up with them.
///
/// A stream of short jobs stays on one thread, since hand-offs (and the GIL) would cost more than
/// the jobs. A second thread joins in as soon as no job has started for 100 µs, so a job that
/// blocks or computes never holds up the others for longer than that.
class ThreadPool {
 public:
  /// At most `slots` jobs of Lane::kHandler start while that many are running and not waiting.
  ThreadPool(size_t slots, Spinner& spinner, Host& host);

  /// Every thread holds `owner`, which must own this pool, since `stop` may leave threads behind.
  void start(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  void post(Lane lane, Job job);
  bool wait(Event& event, TimePoint deadline);
  bool is_pool_thread() const;

  /// Runs what is queued, and joins the threads. Abandons those still busy after `grace`,
  /// unless that is zero.
  void stop(Duration grace);

 private:
  struct Thread {
    std::thread handle;
    std::condition_variable wake;
    bool called = false;
    Lane lane = Lane::kPrompt;  // of the running job
  };
  using Threads = std::list<Thread>;
  using Lock = std::unique_lock<std::mutex>;
  class Waiting;

  void work(Threads::iterator self);
  Duration run_next(Thread& self, Lock& lock);
  void run(Job job);
  bool spin(Lock& lock);
  bool sleep(Thread& self, Lock& lock);
  bool runnable() const;
  void ensure_searcher();
  void count_running(Lane lane, int change);

  const size_t slots_;
  Spinner& spinner_;
  Host& host_;
  std::weak_ptr<void> owner_;
  /// Changes when there may be something new to run.
  std::atomic<uint64_t> news_ = 0;
  Pace pace_of_waits_;
  Pace pace_of_jobs_;

  std::mutex mutex_;  // guards everything below
  std::deque<Job> prompt_;
  std::deque<Job> handlers_;
  Threads threads_;
  Threads exited_;
  std::vector<Thread*> sleepers_;  // the warmest last
  Thread* standby_ = nullptr;      // waits to see whether the running jobs are slow
  std::condition_variable thread_exited_;
  int searching_ = 0;  // awake, or about to be, and without a job
  int running_ = 0;
  int slots_taken_ = 0;
  TimePoint last_start_;
  TimePoint last_end_;
  bool spinning_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
};

}  // namespace gradwire
