#pragma once

#include <torch/csrc/autograd/anomaly_mode.h>

#include "base/mutex.h"

namespace gradwire {

/// A scope guard that turns on torch's check for NaN gradients. The mode belongs to the process, so
/// the guards are counted per process.
class AnomalyCheck {
 public:
  AnomalyCheck() {
    const MutexLock lock(mutex_);
    if (guards_++ > 0) return;
    was_enabled_ = Mode::is_enabled();
    was_checking_ = Mode::should_check_nan();
    if (!was_enabled_ || !was_checking_) Mode::set_enabled(true, true);
  }
  AnomalyCheck(const AnomalyCheck&) = delete;
  AnomalyCheck& operator=(const AnomalyCheck&) = delete;
  ~AnomalyCheck() {
    const MutexLock lock(mutex_);
    if (--guards_ > 0 || (was_enabled_ && was_checking_)) return;
    Mode::set_enabled(was_enabled_, was_checking_);
  }

  static bool is_on() { return Mode::is_enabled() && Mode::should_check_nan(); }

 private:
  using Mode = torch::autograd::AnomalyMode;

  static inline Mutex mutex_;
  static inline int guards_ GUARDED_BY(mutex_) = 0;
  static inline bool was_enabled_ GUARDED_BY(mutex_) = false;
  static inline bool was_checking_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
