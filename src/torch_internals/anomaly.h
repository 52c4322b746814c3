#pragma once

#include <torch/csrc/autograd/anomaly_mode.h>

#include <mutex>

namespace gradwire {

/// Turns on torch's check for NaN gradients while this worker serves a root that has it on.
/// The mode belongs to the process, so it is counted per process.
class AnomalyCheck {
 public:
  AnomalyCheck() {
    const std::lock_guard lock(state().mutex);
    if (state().users++ > 0) return;
    state().was_enabled = Mode::is_enabled();
    state().was_checking = Mode::should_check_nan();
    if (!state().was_enabled || !state().was_checking) Mode::set_enabled(true, true);
  }
  AnomalyCheck(const AnomalyCheck&) = delete;
  AnomalyCheck& operator=(const AnomalyCheck&) = delete;
  ~AnomalyCheck() {
    const std::lock_guard lock(state().mutex);
    if (--state().users > 0 || (state().was_enabled && state().was_checking)) return;
    Mode::set_enabled(state().was_enabled, state().was_checking);
  }

  static bool is_on() { return Mode::is_enabled() && Mode::should_check_nan(); }

 private:
  using Mode = torch::autograd::AnomalyMode;

  struct State {
    std::mutex mutex;  // guards the rest
    int users = 0;
    bool was_enabled = false;
    bool was_checking = false;
  };
  static State& state() {
    static State shared;
    return shared;
  }
};

}  // namespace gradwire
