#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <mutex>
#include <vector>

#include "autograd/contexts.h"

namespace gradwire {

/// Applies a context's gradients on the worker that owns the parameters, for an optimizer of either
/// language. Thread-safe.
class Stepper {
 public:
  Stepper(const Environment& env, Contexts& contexts) : env_(env), contexts_(contexts) {}

  /// Runs `step` while each parameter's `.grad` is its gradient in `context`, or none; with a
  /// `context` of 0, on `.grad` as it is. What it makes of those gradients stays in the context.
  /// Steps on one worker never overlap, since optimizers of different trainers share parameters.
  /// The GIL must not be held.
  void step(GlobalId context, const std::vector<at::Tensor>& parameters,
            const std::function<void()>& step);

 private:
  const Environment& env_;
  Contexts& contexts_;
  std::recursive_mutex mutex_;
};

}  // namespace gradwire
