#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

/// Clipping by the norm over all owners, in the order in which it is done. The functions that take
/// parameters run on each owner, inside StepExecutor::step, and know only `.grad`.
namespace gradwire {

/// Stands for the norm of a gradient that does not exist.
inline constexpr int kNoGradient = -1;

/// The norm of each parameter's gradient, as one vector on the CPU. A norm that is a subclass with
/// its own dispatch, such as a DTensor, goes through `plain_norm`.
at::Tensor gradient_norms(const std::vector<at::Tensor>& parameters, double norm_type,
                          const std::function<at::Tensor(const at::Tensor&)>& plain_norm);

/// The norm of all those gradients together. Given their norms in the order of the parameters, it
/// has the same bits as in one process, wherever they live.
at::Tensor total_norm(const at::Tensor& norms, double norm_type);

/// What to multiply the gradients by: exactly 1 if they are small enough.
double clipping_factor(const at::Tensor& total, double max_norm);

void scale_gradients(const std::vector<at::Tensor>& parameters, double factor);

}  // namespace gradwire
