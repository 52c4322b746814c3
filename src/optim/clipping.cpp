#include "optim/clipping.h"

#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace gradwire {
namespace {

at::Tensor norm_of(const at::Tensor& gradient, double norm_type) {
  if (gradient.layout() == at::kStrided && gradient.numel() > 0) {
    return at::linalg_vector_norm(gradient, norm_type);
  }
  // Until it is coalesced, a sparse gradient has a row for each time that the row was used.
  const at::Tensor values = gradient.is_sparse()                ? gradient.coalesce().values()
                            : gradient.layout() == at::kStrided ? gradient
                                                                : gradient.values();
  if (values.numel() > 0) return at::linalg_vector_norm(values, norm_type);
  return at::zeros({}, values.options().dtype(c10::toRealValueType(values.scalar_type())));
}

}  // namespace

at::Tensor gradient_norms(const std::vector<at::Tensor>& parameters, double norm_type,
                          const std::function<at::Tensor(const at::Tensor&)>& plain_norm) {
  const c10::NoGradGuard no_grad;
  if (parameters.empty()) return at::zeros({0});
  // Gathered on one device, so that the CPU waits for the device once.
  const at::Device device = parameters.front().device();
  std::vector<at::Tensor> norms;
  norms.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    const auto real = at::dtype(c10::toRealValueType(parameter.scalar_type())).device(device);
    const at::Tensor norm =
        gradient.defined() ? norm_of(gradient, norm_type) : at::full({}, kNoGradient, real);
    norms.push_back(
        (norm.key_set().has(c10::DispatchKey::Python) ? plain_norm(norm) : norm).to(device));
  }
  return at::stack(norms).cpu();
}

at::Tensor total_norm(const at::Tensor& norms, double norm_type) {
  const at::Tensor present = norms.masked_select(norms.ne(kNoGradient));
  return present.numel() > 0 ? at::linalg_vector_norm(present, norm_type) : at::zeros({});
}

double clipping_factor(const at::Tensor& total, double max_norm) {
  // Rounded step by step as in torch.nn.utils.clip_grad_norm_. A NaN stays one.
  constexpr double kEpsilon = 1e-6;
  return std::min(total.add(kEpsilon).reciprocal().mul(max_norm).item<double>(), 1.0);
}

void scale_gradients(const std::vector<at::Tensor>& parameters, double factor) {
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& parameter : parameters) {
    if (const at::Tensor& gradient = parameter.grad(); gradient.defined()) gradient.mul_(factor);
  }
}

}  // namespace gradwire
