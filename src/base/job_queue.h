#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "base/scheduler.h"

namespace gradwire {

/// The queued jobs of a thread pool, and the policy for which may start. Not thread-safe.
///
/// A job that waits for a nested call gives up its slot but keeps its thread. If a burst of such
/// jobs took every thread, the calls that they wait for would find none. So jobs are grouped in
/// levels by the depth of their call, and each level may take only a part of the threads that the
/// others leave. The deepest level can therefore always run, and its end frees the one above.
class JobQueue {
 public:
  struct Entry {
    Job job;
    Refusal refuse = nullptr;
    uint64_t arrival = 0;
  };

  struct Level {
    Lane lane = Lane::kHandler;
    uint32_t depth = 0;
    std::deque<Entry> queued = {};
    /// Jobs that have a thread, whether they run or wait.
    size_t active = 0;
    /// A quota above the usual, granted because the level stalled.
    size_t raised_quota = 0;
    /// Consecutive calls of `find_stall` that saw it lack a thread, with no job started or ended.
    int stalled_checks = 0;
  };

  JobQueue(size_t slots, size_t threads) : slots_(slots), threads_(threads) {}

  /// The number of threads to divide among the levels.
  size_t threads() const { return threads_; }
  void set_threads(size_t threads) { threads_ = threads; }

  void push(Lane lane, uint32_t depth, Entry entry);

  /// The level whose first job starts next: prompt jobs, then handlers in order of arrival. Null if
  /// none may start.
  Level* next();
  /// Takes that job, which is active and running until `finish`.
  Entry start(Level& level);
  void finish(Level& level);

  /// An active job begins (-1) or ends (+1) a wait.
  void count_running(Lane lane, int change);
  int running() const { return running_; }

  /// Whether a queued job may be held back by its level's quota.
  bool is_crowded() const { return queued_ > 0 && active_ >= threads_ / 4; }

  /// Called at regular intervals. Raises the quota of each level that has stalled, since its active
  /// jobs may wait for its queued ones. Returns the level that has stalled for `checks` calls, if
  /// any: the prompt one, or else the deepest.
  Level* find_stall(bool has_free_thread, int checks);

  /// Removes the jobs of `level` that have a `refuse`, and tells whether that left it empty.
  bool take_refusable(Level& level, std::vector<Entry>& taken);

 private:
  bool has_slot(const Level& level) const;
  bool is_within_quota(const Level& level) const;
  void forget_if_idle(Level& level);

  const size_t slots_;
  size_t threads_;
  Level prompt_{Lane::kPrompt};
  std::map<uint32_t, Level> handlers_;  // by depth
  uint64_t arrivals_ = 0;
  size_t queued_ = 0;
  size_t active_ = 0;
  int running_ = 0;
  int slots_taken_ = 0;
};

}  // namespace gradwire
