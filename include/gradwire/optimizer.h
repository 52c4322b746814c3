#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "gradwire/context.h"

namespace torch::optim {
class Optimizer;
class OptimizerOptions;
}  // namespace torch::optim

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace gradwire {

/// Steps each parameter on its owner, a C++ or a Python worker, with libtorch's optimizers.
///
/// Whatever asks the owners asks them all at once, waits for all, and throws the first error.
/// Threads may share one as long as none adds a group, changes options or loads.
class GRADWIRE_API Optimizer {
 public:
  /// `parameters` are group 0. The type of `options` chooses the algorithm: SGDOptions,
  /// AdamOptions, AdamWOptions, AdagradOptions or RMSpropOptions. `worker` must outlive this.
  Optimizer(Worker& worker, const std::vector<Ref<at::Tensor>>& parameters,
            const torch::optim::OptimizerOptions& options);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  /// Adds a group and returns its number. `options` must be of the first group's type, and inherit
  /// nothing from it. A tensor that is listed twice is stepped once; one that is in another group
  /// already is refused.
  size_t add_group(const std::vector<Ref<at::Tensor>>& parameters,
                   const torch::optim::OptimizerOptions& options);

  /// Changes reach the owners with the next step: `optimizer.options(1).set_lr(0.01)`.
  torch::optim::OptimizerOptions& options(size_t group = 0);

  /// What libtorch's schedulers take: `StepLR schedule(optimizer.for_scheduler(), 10)`. It holds
  /// the groups' options, but not their parameters, so use it for nothing else.
  torch::optim::Optimizer& for_scheduler();

  /// Applies the context's gradients. A parameter without one is skipped. Steps from several
  /// trainers do not overlap on one owner. After a step that may have run on only some owners,
  /// every step throws until `load` succeeds.
  void step(const Context& context);

  /// For plain `loss.backward()`: these apply, and clear, each parameter's `.grad`. Inside a
  /// context, `zero_grad` clears that context's gradients too.
  void step();
  void zero_grad();

  /// Scales the context's gradients, or else `.grad`, so that their norm over all owners is at
  /// most `max_norm`. Returns the norm that they had.
  double clip_grad_norm(const Context& context, double max_norm, double norm_type = 2);
  double clip_grad_norm(double max_norm, double norm_type = 2);

  /// The options and the state, exactly as libtorch's optimizer with the same groups saves them.
  /// `torch::save(optimizer, path)` and `torch::load(optimizer, path)` call these.
  void save(torch::serialize::OutputArchive& archive) const;
  /// The parameters may have other owners than when it was saved. If the archive does not fit,
  /// throws and changes nothing. If the load fails halfway, steps throw until another succeeds.
  void load(torch::serialize::InputArchive& archive);

 private:
  struct GRADWIRE_HIDDEN State;

  std::unique_ptr<State> state_;
};

inline torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                   const Optimizer& optimizer) {
  optimizer.save(archive);
  return archive;
}

inline torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                  Optimizer& optimizer) {
  optimizer.load(archive);
  return archive;
}

}  // namespace gradwire
