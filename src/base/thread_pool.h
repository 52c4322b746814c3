#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/embedder.h"
#include "base/job_queue.h"
#include "base/limits.h"
#include "base/mutex.h"
#include "base/scheduler.h"
#include "base/spinner.h"

namespace gradwire {

/// A thread pool that runs jobs on as few threads as keep up with them.
///
/// A stream of short jobs stays on one thread, since hand-offs (and the GIL) would cost more than
/// the jobs. A second thread joins in as soon as no job has started for 100 µs, so a job that
/// blocks or computes never holds up the others for longer than that.
///
/// The threads are bounded, and JobQueue sets their quotas. When jobs get none for too long, the
/// pool refuses the queued calls. If other jobs starve, it fails the waits of those that have
/// threads.
class ThreadPool {
 public:
  struct Settings {
    /// No job of Lane::kHandler starts while this many are running and not waiting.
    size_t slots;
    size_t max_threads = std::max(limits::kPoolThreads, limits::kThreadsPerSlot* slots);
    /// How long a level of the queue may lack a thread while none of its jobs starts or ends.
    Duration stall_timeout = std::chrono::seconds(20);
    /// The same, when every thread waits and the system refuses another.
    Duration deadlock_timeout = stall_timeout;

    /// The pool cannot tell a deadlock from slow nested calls. So it waits for a part of the time
    /// that calls may take (zero: no limit), and its error still comes before their timeout.
    static Settings for_calls(size_t slots, Duration call_timeout);
  };
  /// Has the contract of Scheduler::at.
  using Timer = std::function<void(TimePoint, Job)>;

  ThreadPool(const Settings& settings, Timer timer, Spinner& spinner, Embedder& embedder);

  /// Every thread holds `owner`, which must own this pool, since `stop` may leave threads behind.
  void start(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  void post(Lane lane, Job job, uint32_t depth = 0, Refusal refuse = nullptr);
  bool wait(Event& event, TimePoint deadline);
  bool is_pool_thread() const;

  /// Runs what is queued, and joins the threads. Abandons those still busy after `grace`,
  /// unless that is zero.
  void stop(Duration grace);

 private:
  struct Thread {
    std::thread handle;
    std::condition_variable wake;
    bool notified = false;
    Lane lane = Lane::kPrompt;  // of the running job
  };
  using Threads = std::list<Thread>;
  class WaitGuard;

  void work(Threads::iterator self);
  Duration run_next(Thread& self, JobQueue::Level& level) REQUIRES(mutex_);
  void run(Job job);
  bool spin() REQUIRES(mutex_);
  bool sleep(Thread& self, MutexLock& lock) REQUIRES(mutex_);
  void ensure_searcher() REQUIRES(mutex_);
  void add_thread() REQUIRES(mutex_);
  void schedule_stall_check() REQUIRES(mutex_);
  void check_for_stall();
  std::string describe_shortage(Duration waited) const REQUIRES(mutex_);

  const Settings settings_;
  const Timer timer_;
  Spinner& spinner_;
  Embedder& embedder_;
  std::weak_ptr<void> owner_;
  /// Changes when there may be something new to run.
  std::atomic<uint64_t> queue_version_ = 0;
  /// Changes when the jobs that are waiting must fail.
  std::atomic<uint64_t> wait_aborts_ = 0;
  SpinPolicy wait_spin_;
  SpinPolicy job_spin_;

  Mutex mutex_;
  JobQueue queue_ GUARDED_BY(mutex_);
  Threads threads_ GUARDED_BY(mutex_);
  Threads exited_ GUARDED_BY(mutex_);
  std::vector<Thread*> sleepers_ GUARDED_BY(mutex_);  // the warmest last
  Thread* standby_ GUARDED_BY(mutex_) = nullptr;  // waits to see whether the running jobs are slow
  std::condition_variable thread_exited_;
  int searching_ GUARDED_BY(mutex_) = 0;  // awake, or about to be, and without a job
  TimePoint last_start_ GUARDED_BY(mutex_);
  TimePoint last_end_ GUARDED_BY(mutex_);
  /// Why and when the system last refused a thread. Empty once that is long ago.
  std::string thread_error_ GUARDED_BY(mutex_);
  TimePoint thread_error_time_ GUARDED_BY(mutex_);
  std::string wait_abort_reason_ GUARDED_BY(mutex_);
  bool stall_check_scheduled_ GUARDED_BY(mutex_) = false;
  bool spinning_ GUARDED_BY(mutex_) = false;
  bool stopping_ GUARDED_BY(mutex_) = false;
  bool stopped_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
