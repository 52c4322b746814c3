#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "optim/algorithms.h"

namespace gradwire {

/// One owner's share of an optimizer. But for `parameters`, use it only inside Stepper::step.
class LocalOptimizer {
 public:
  /// By the parameter's position in `parameters`.
  using States = std::map<size_t, std::unique_ptr<Algorithm::State>>;

  explicit LocalOptimizer(const Algorithm& algorithm) : algorithm(algorithm) {}

  void add_group(const std::vector<at::Tensor>& parameters, const Algorithm::Options& options);
  /// Throws if there is no such group.
  Algorithm::Options& options(size_t group);
  /// Of all groups, in order. Thread-safe.
  std::vector<at::Tensor> parameters();

  void step();

  /// Their tensors are copies, on the CPU.
  States states();
  /// Replaces all state with copies. If one does not fit its parameter, throws and changes nothing.
  void load(States states);

  const Algorithm& algorithm;

 private:
  /// An optimizer each, since libtorch overrides some options of a group that is added to one, and
  /// its Adagrad makes no state for such a group.
  std::vector<std::unique_ptr<torch::optim::Optimizer>> groups_;

  std::mutex mutex_;
  std::vector<at::Tensor> parameters_;  // guarded by `mutex_`
};

}  // namespace gradwire
