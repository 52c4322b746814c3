#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "autograd/contexts.h"

namespace gradwire {

/// What a function does with some parameters on their owner.
enum class Access : uint8_t {
  /// Reads or writes their gradients or an optimizer's state.
  kState,
  /// Clears their gradients.
  kClear,
  /// Measures their gradients for a step, as clipping does.
  kNorm,
  /// Updates those that have a gradient.
  kStep,
  /// Overwrites them all, and leaves their gradients alone.
  kLoad,
};

/// The executor of an optimizer's operations on the parameters' owner, for either language. It
/// locks out the work of other trainers on the same parameters. Thread-safe.
class StepExecutor {
 public:
  StepExecutor(const Environment& env, PeerId self, Contexts& contexts)
      : env_(env), self_(self), contexts_(contexts) {}

  /// Runs `function` while each parameter's `.grad` is its gradient in `context`, or none; with a
  /// `context` of 0, on `.grad` as it is. What it makes of those gradients stays in the context.
  /// kNorm and kStep throw if the backward pass left the gradients in the other place.
  /// The GIL must not be held.
  ///
  /// For kLoad, `parameters` is emptied before `function` runs, since torch can swap only tensors
  /// that nobody else holds.
  void step(GlobalId context, std::vector<at::Tensor>& parameters, Access access,
            const std::function<void()>& function);

 private:
  const Environment& env_;
  const PeerId self_;
  Contexts& contexts_;
};

}  // namespace gradwire
