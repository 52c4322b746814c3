#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "base/failure.h"
#include "base/mutex.h"
#include "base/scheduler.h"

namespace gradwire {

/// A value or a failure that comes later. It ends exactly once: the first outcome wins.
/// Thread-safe; whoever ends it must keep it alive meanwhile.
template <class T>
class Promise {
 public:
  bool succeed(T value) {
    return end([&] { value_ = std::move(value); });
  }
  bool fail(Failure failure) {
    return end([&] { failure_ = std::move(failure); });
  }

  /// Runs `job` on the thread that ends this, which may be the I/O thread; at once if it has ended.
  void when_done(Job job) {
    {
      const MutexLock lock(mutex_);
      if (!done_.is_set()) {
        jobs_.push_back(std::move(job));
        return;
      }
    }
    job();
  }

  Event& done() { return done_; }

  /// These two may be read only once it is done.
  const std::optional<Failure>& failure() const { return failure_; }
  T& value() { return value_; }

 private:
  template <class Store>
  bool end(const Store& store) {
    std::vector<Job> jobs;
    {
      const MutexLock lock(mutex_);
      if (done_.is_set()) return false;
      store();
      jobs.swap(jobs_);
      done_.set();
    }
    for (const Job& job : jobs) job();
    return true;
  }

  Event done_;
  Mutex mutex_;  // also guards the outcome, until `done_` is set
  std::vector<Job> jobs_ GUARDED_BY(mutex_);
  T value_{};
  std::optional<Failure> failure_;
};

}  // namespace gradwire
