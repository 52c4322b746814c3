#include "base/thread_pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPatience = 100us;
constexpr Duration kIdleThreadLife = 10s;
constexpr Duration kInterruptCheckInterval = 50ms;

struct Membership {
  ThreadPool* pool = nullptr;
  const Lane* lane = nullptr;
};
/// Set while this thread runs a job and counts as running.
thread_local Membership current;

}  // namespace

/// Takes the calling thread out of its pool's count of running jobs.
class ThreadPool::Waiting {
 public:
  Waiting() : left_(std::exchange(current, {})) {
    if (left_.pool == nullptr) return;
    const std::lock_guard lock(left_.pool->mutex_);
    left_.pool->count_running(*left_.lane, -1);
    left_.pool->ensure_searcher();
  }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

  // Takes the slot back even if all are taken: the job may hold a lock that their holders want.
  ~Waiting() {
    current = left_;
    if (left_.pool == nullptr) return;
    const std::lock_guard lock(left_.pool->mutex_);
    left_.pool->count_running(*left_.lane, +1);
  }

 private:
  const Membership left_;
};

ThreadPool::ThreadPool(size_t slots, Spinner& spinner, Host& host)
    : slots_(slots), spinner_(spinner), host_(host) {}

void ThreadPool::post(Lane lane, Job job) {
  Lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    run(std::move(job));
    return;
  }
  (lane == Lane::kPrompt ? prompt_ : handlers_).push_back(std::move(job));
  ensure_searcher();
}

bool ThreadPool::wait(Event& event, TimePoint deadline) {
  if (event.is_set()) return true;
  const Waiting waiting;
  const TimePoint start = Clock::now();
  const Duration spin_time = std::min(pace_of_waits_.spin_time(), deadline - start);
  if (!spinner_.spin_until([&] { return event.is_set(); }, start, spin_time)) {
    while (!event.sleep_until(std::min(deadline, Clock::now() + kInterruptCheckInterval))) {
      if (Clock::now() >= deadline) return false;
      host_.check_interrupt();
    }
  }
  pace_of_waits_.note_wait(Clock::now() - start);
  return true;
}

bool ThreadPool::is_pool_thread() const {
  return current.pool == this;
}

void ThreadPool::stop(Duration grace) {
  Lock lock(mutex_);
  stopping_ = true;
  ++news_;
  for (Thread* sleeper : sleepers_) sleeper->wake.notify_one();
  const size_t own_threads = is_pool_thread() ? 1 : 0;
  thread_exited_.wait_until(lock, deadline_after(Clock::now(), grace),
                            [&] { return threads_.size() <= own_threads; });
  stopped_ = true;
  for (Thread& thread : threads_) thread.handle.detach();
  Threads exited = std::exchange(exited_, {});
  lock.unlock();
  for (Thread& thread : exited) thread.handle.join();
}

bool ThreadPool::runnable() const {
  return !prompt_.empty() || (!handlers_.empty() && static_cast<size_t>(slots_taken_) < slots_);
}

void ThreadPool::count_running(Lane lane, int change) {
  running_ += change;
  if (lane == Lane::kHandler) slots_taken_ += change;
}

void ThreadPool::ensure_searcher() {
  if (!runnable()) return;
  ++news_;
  if (searching_ > 0) {
    if (standby_ != nullptr && running_ == 0) standby_->wake.notify_one();
    return;
  }
  if (!sleepers_.empty()) {
    Thread* sleeper = sleepers_.back();
    sleepers_.pop_back();
    sleeper->called = true;
    ++searching_;
    sleeper->wake.notify_one();
    return;
  }
  if (stopped_) return;
  const auto thread = threads_.emplace(threads_.end());
  try {
    thread->handle = std::thread([this, thread, owner = owner_.lock()] {
      host_.run_thread([&] { work(thread); });
      Lock lock(mutex_);
      if (stopped_) return;
      Threads earlier = std::exchange(exited_, {});
      exited_.splice(exited_.end(), threads_, thread);
      thread_exited_.notify_all();
      lock.unlock();
      for (Thread& other : earlier) other.handle.join();
    });
    ++searching_;
  } catch (const std::system_error&) {
    threads_.erase(thread);  // the job waits for a thread that exists, or for the next attempt
  }
}

void ThreadPool::work(Threads::iterator self) {
  Lock lock(mutex_);
  Duration last_job{};
  bool may_spin = false;
  for (;;) {
    if (runnable()) {
      const TimePoint overdue = last_start_ + kPatience;
      if (running_ == 0 || last_job >= kPatience || Clock::now() >= overdue) {
        last_job = run_next(*self, lock);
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
      may_spin = spin(lock);
      continue;
    }
    last_job = {};
    if (!sleep(*self, lock)) return;
  }
}

Duration ThreadPool::run_next(Thread& self, Lock& lock) {
  self.lane = prompt_.empty() ? Lane::kHandler : Lane::kPrompt;
  std::deque<Job>& queue = prompt_.empty() ? handlers_ : prompt_;
  Job job = std::move(queue.front());
  queue.pop_front();
  --searching_;
  const TimePoint start = last_start_ = Clock::now();
  if (running_ == 0) pace_of_jobs_.note_wait(start - last_end_);
  count_running(self.lane, +1);
  ensure_searcher();
  lock.unlock();

  current = {this, &self.lane};
  run(std::move(job));
  current = {};

  const TimePoint end = Clock::now();
  lock.lock();
  last_end_ = end;
  count_running(self.lane, -1);
  ++searching_;
  return end - start;
}

void ThreadPool::run(Job job) {
  try {
    std::exchange(job, nullptr)();
  } catch (const std::exception& error) {
    host_.warn(std::string("a background job failed: ") + error.what());
  }
}

bool ThreadPool::spin(Lock& lock) {
  spinning_ = true;
  const uint64_t seen = news_;
  const TimePoint start = last_end_;
  lock.unlock();
  const bool found =
      spinner_.spin_until([&] { return news_ != seen; }, start, pace_of_jobs_.spin_time());
  lock.lock();
  spinning_ = false;
  return found;
}

/// False if the thread should exit.
bool ThreadPool::sleep(Thread& self, Lock& lock) {
  --searching_;
  self.called = false;
  sleepers_.push_back(&self);
  const auto woken = [&] { return self.called || stopping_; };
  if (!self.wake.wait_for(lock, kIdleThreadLife, woken) && sleepers_.size() <= slots_) {
    self.wake.wait(lock, woken);
  }
  if (!self.called) std::erase(sleepers_, &self);
  return self.called;
}

}  // namespace gradwire
