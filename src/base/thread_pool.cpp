#include "base/thread_pool.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr Duration kStartDelay = 100us;
constexpr Duration kIdleThreadLife = 10s;
constexpr Duration kInterruptCheckInterval = 50ms;
constexpr Duration kStallCheckInterval = 50ms;
/// How long the pool keeps to the threads that it has after the system refused one.
constexpr Duration kThreadErrorLife = 20s;

struct CurrentJob {
  ThreadPool* pool = nullptr;
  const Lane* lane = nullptr;
};
/// Set while this thread runs a job and counts as running.
thread_local CurrentJob current;

}  // namespace

/// A guard that takes the calling thread out of its pool's count of running jobs.
class ThreadPool::WaitGuard {
 public:
  WaitGuard() : job_(std::exchange(current, {})) {
    if (job_.pool == nullptr) return;
    const MutexLock lock(job_.pool->mutex_);
    job_.pool->queue_.count_running(*job_.lane, -1);
    job_.pool->ensure_searcher();
  }
  WaitGuard(const WaitGuard&) = delete;
  WaitGuard& operator=(const WaitGuard&) = delete;

  // Takes the slot back even if all are taken: the job may hold a lock that their holders want.
  ~WaitGuard() {
    current = job_;
    if (job_.pool == nullptr) return;
    const MutexLock lock(job_.pool->mutex_);
    job_.pool->queue_.count_running(*job_.lane, +1);
  }

 private:
  const CurrentJob job_;
};

ThreadPool::Settings ThreadPool::Settings::for_calls(size_t slots, Duration call_timeout) {
  constexpr Duration kLongest = 30min;
  if (call_timeout <= Duration::zero() || call_timeout > kLongest) call_timeout = kLongest;
  return {.slots = slots,
          .stall_timeout = std::max<Duration>(call_timeout / 3, 20s),
          .deadlock_timeout = std::max<Duration>(call_timeout / 5, 1s)};
}

ThreadPool::ThreadPool(const Settings& settings, Timer timer, Spinner& spinner, Embedder& embedder)
    : settings_(settings),
      timer_(std::move(timer)),
      spinner_(spinner),
      embedder_(embedder),
      queue_(settings.slots, settings.max_threads) {}

void ThreadPool::post(Lane lane, Job job, uint32_t depth, Refusal refuse) {
  MutexLock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    run(std::move(job));
    return;
  }
  queue_.push(lane, depth, {std::move(job), std::move(refuse)});
  ensure_searcher();
}

bool ThreadPool::wait(Event& event, TimePoint deadline) {
  if (event.is_set()) return true;
  const bool holds_thread = is_pool_thread();
  const uint64_t aborts = wait_aborts_;
  const WaitGuard waiting;
  const TimePoint start = Clock::now();
  const Duration spin_time = std::min(wait_spin_.spin_time(), deadline - start);
  if (!spinner_.spin_until([&] { return event.is_set(); }, start, spin_time)) {
    while (!event.sleep_until(std::min(deadline, Clock::now() + kInterruptCheckInterval))) {
      if (Clock::now() >= deadline) return false;
      embedder_.check_interrupt();
      if (wait_aborts_ == aborts) continue;
      // With no thread at all, what a user's thread waits for may be among the starving jobs.
      const MutexLock lock(mutex_);
      if (holds_thread || threads_.empty()) throw Error("a wait was ended: " + wait_abort_reason_);
    }
  }
  wait_spin_.note_wait(Clock::now() - start);
  return true;
}

bool ThreadPool::is_pool_thread() const {
  return current.pool == this;
}

void ThreadPool::stop(Duration grace) {
  MutexLock lock(mutex_);
  stopping_ = true;
  ++queue_version_;
  for (Thread* sleeper : sleepers_) sleeper->wake.notify_one();
  const size_t own_threads = is_pool_thread() ? 1 : 0;
  thread_exited_.wait_until(lock, deadline_after(Clock::now(), grace),
                            [&]() REQUIRES(mutex_) { return threads_.size() <= own_threads; });
  stopped_ = true;
  for (Thread& thread : threads_) thread.handle.detach();
  Threads exited = std::exchange(exited_, {});
  lock.unlock();
  for (Thread& thread : exited) thread.handle.join();
}

void ThreadPool::ensure_searcher() {
  if (queue_.is_crowded()) schedule_stall_check();
  if (queue_.next() == nullptr) return;
  ++queue_version_;
  if (searching_ > 0) {
    if (standby_ != nullptr && queue_.running() == 0) standby_->wake.notify_one();
    return;
  }
  if (!sleepers_.empty()) {
    Thread* sleeper = sleepers_.back();
    sleepers_.pop_back();
    sleeper->notified = true;
    ++searching_;
    sleeper->wake.notify_one();
    return;
  }
  if (!stopped_) add_thread();
}

void ThreadPool::add_thread() {
  if (threads_.size() >= settings_.max_threads) return schedule_stall_check();
  const auto thread = threads_.emplace(threads_.end());
  try {
    thread->handle = std::thread([this, thread, owner = owner_.lock()] {
      embedder_.run_thread([&] { work(thread); });
      MutexLock lock(mutex_);
      if (stopped_) return;
      Threads earlier = std::exchange(exited_, {});
      exited_.splice(exited_.end(), threads_, thread);
      thread_exited_.notify_all();
      lock.unlock();
      for (Thread& other : earlier) other.handle.join();
    });
    ++searching_;
    queue_.set_threads(std::max(queue_.threads(), threads_.size()));
  } catch (const std::exception& error) {
    threads_.erase(thread);  // the job waits for a thread that exists, or for the next attempt
    queue_.set_threads(threads_.size());
    thread_error_ = error.what();
    thread_error_time_ = Clock::now();
    schedule_stall_check();
  }
}

void ThreadPool::schedule_stall_check() {
  if (std::exchange(stall_check_scheduled_, true)) return;
  timer_(Clock::now() + kStallCheckInterval, [this] { check_for_stall(); });
}

/// Runs on the I/O thread, while jobs lack threads and for a while after the system refused one.
void ThreadPool::check_for_stall() {
  MutexLock lock(mutex_);
  stall_check_scheduled_ = false;
  if (!thread_error_.empty() && Clock::now() - thread_error_time_ > kThreadErrorLife) {
    thread_error_.clear();
    queue_.set_threads(settings_.max_threads);
  }
  if (!thread_error_.empty()) schedule_stall_check();
  ensure_searcher();

  const bool has_free_thread = searching_ > 0 || !sleepers_.empty();
  Duration timeout = settings_.stall_timeout;
  if (!has_free_thread && !thread_error_.empty() && queue_.running() == 0) {
    timeout = settings_.deadlock_timeout;
  }
  JobQueue::Level* stalled =
      queue_.find_stall(has_free_thread, static_cast<int>(timeout / kStallCheckInterval));
  if (stalled == nullptr) return ensure_searcher();  // a quota may have risen

  const std::string reason = describe_shortage(timeout);
  std::vector<JobQueue::Entry> refused;
  if (!queue_.take_refusable(*stalled, refused)) {
    wait_abort_reason_ = reason;
    ++wait_aborts_;
  }
  lock.unlock();
  for (const JobQueue::Entry& entry : refused) entry.refuse("it was not started: " + reason);
}

std::string ThreadPool::describe_shortage(Duration waited) const {
  const std::string cause =
      thread_error_.empty()
          ? concat("its limit is ", settings_.max_threads, ", or ", limits::kThreadsPerSlot,
                   " for each of num_worker_threads if that is more")
          : concat("the system refuses another (", thread_error_,
                   "; see ulimit -u, ulimit -v and the container's limit on pids)");
  return concat("this worker is out of threads. It has ", threads_.size(), ", and ", cause,
                ". None came free within ", to_milliseconds(waited),
                " ms, which grows with the option rpc_timeout. A function or callback keeps its "
                "thread while it waits for a nested call. Raise the limit, make fewer such calls "
                "at once, or return a future from an async_execution function, which holds no "
                "thread");
}

void ThreadPool::work(Threads::iterator self) {
  MutexLock lock(mutex_);
  Duration last_job{};
  bool may_spin = false;
  for (;;) {
    if (JobQueue::Level* level = queue_.next()) {
      const TimePoint overdue = last_start_ + kStartDelay;
      if (queue_.running() == 0 || last_job >= kStartDelay || Clock::now() >= overdue) {
        last_job = run_next(*self, *level);
        may_spin = true;
        continue;
      }
      if (searching_ == 1) {
        standby_ = &*self;
        self->wake.wait_until(lock, overdue);
        standby_ = nullptr;
        may_spin = false;
        continue;
      }
    } else if (may_spin && !spinning_ && !stopping_) {
      may_spin = spin();
      continue;
    }
    last_job = {};
    if (!sleep(*self, lock)) return;
  }
}

Duration ThreadPool::run_next(Thread& self, JobQueue::Level& level) {
  self.lane = level.lane;
  --searching_;
  const TimePoint start = last_start_ = Clock::now();
  if (queue_.running() == 0) job_spin_.note_wait(start - last_end_);
  JobQueue::Entry entry = queue_.start(level);
  ensure_searcher();
  TimePoint end;
  {
    const ScopedUnlock<Mutex> unlocked(mutex_);
    current = {this, &self.lane};
    entry.refuse = nullptr;
    run(std::move(entry.job));
    current = {};
    end = Clock::now();
  }
  last_end_ = end;
  queue_.finish(level);
  ++searching_;
  return end - start;
}

void ThreadPool::run(Job job) {
  try {
    std::exchange(job, nullptr)();
  } catch (const std::exception& error) {
    embedder_.warn(std::string("a background job failed: ") + error.what());
  }
}

bool ThreadPool::spin() {
  spinning_ = true;
  const uint64_t seen = queue_version_;
  const TimePoint start = last_end_;
  bool found = false;
  {
    const ScopedUnlock<Mutex> unlocked(mutex_);
    found =
        spinner_.spin_until([&] { return queue_version_ != seen; }, start, job_spin_.spin_time());
  }
  spinning_ = false;
  return found;
}

/// False if the thread should exit.
bool ThreadPool::sleep(Thread& self, MutexLock& lock) {
  --searching_;
  self.notified = false;
  sleepers_.push_back(&self);
  const auto woken = [&]() REQUIRES(mutex_) { return self.notified || stopping_; };
  if (!self.wake.wait_for(lock, kIdleThreadLife, woken) && sleepers_.size() <= settings_.slots) {
    self.wake.wait(lock, woken);
  }
  if (!self.notified) std::erase(sleepers_, &self);
  return self.notified;
}

}  // namespace gradwire
