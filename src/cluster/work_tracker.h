#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "base/scheduler.h"

namespace gradwire {

/// A counter of the work that a graceful shutdown waits for: calls from their start to their reply,
/// handlers, callbacks and backward passes. Thread-safe.
class WorkTracker {
 public:
  struct End {
    void operator()(WorkTracker* work_tracker) const {
      if ((--work_tracker->state_ & kBusyMask) == 0 && work_tracker->watched_)
        work_tracker->on_idle_();
    }
  };
  /// Work goes on while this lives. Drop it with no lock held, and only after taking the tokens of
  /// the work that follows from it.
  using Token = std::unique_ptr<WorkTracker, End>;

  Token begin() {
    state_ += kBusyMask + 2;  // one more begun, and one more busy
    return Token(this);
  }

  /// If idle, a number that changes whenever work begins.
  std::optional<uint64_t> idle_epoch() const {
    const uint64_t state = state_;
    return (state & kBusyMask) == 0 ? std::optional(state) : std::nullopt;
  }

  /// From now on runs `job` whenever the last token goes, on that thread. Call it at most once.
  void watch(Job job) {
    on_idle_ = std::move(job);
    watched_ = true;
  }

 private:
  static constexpr uint64_t kBusyMask = (uint64_t{1} << 28) - 1;

  std::atomic<uint64_t> state_ = 0;
  std::atomic<bool> watched_ = false;
  Job on_idle_;
};

}  // namespace gradwire
