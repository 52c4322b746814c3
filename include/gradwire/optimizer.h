#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gradwire/context.h"

namespace torch::optim {
class OptimizerOptions;
}

namespace gradwire {

class LocalOptimizer;

/// Steps each parameter on its owner, with one torch::optim optimizer per owner.
class Optimizer {
 public:
  /// The type of `options` chooses the algorithm: SGDOptions, AdamOptions, AdamWOptions,
  /// AdagradOptions or RMSpropOptions. Waits for the owners, and throws what they throw.
  /// `worker` must outlive this.
  Optimizer(Worker& worker, const std::vector<Ref<at::Tensor>>& parameters,
            const torch::optim::OptimizerOptions& options);

  /// Applies the context's gradients, on all owners at once. A parameter without one is skipped.
  /// Steps from several trainers do not overlap on one owner.
  void step(const Context& context);

  /// For plain `loss.backward()`: these apply, and clear, each parameter's `.grad`.
  void step();
  void zero_grad();

 private:
  void run_on_owners(const std::string& function, int64_t context_id);

  Worker& worker_;
  std::vector<Ref<LocalOptimizer>> optimizers_;
};

}  // namespace gradwire
