#include "torch_internals/leaves.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <string_view>

namespace gradwire {

const at::Tensor* leaf_of(Node& node) {
  auto* accumulator = node_as<torch::autograd::AccumulateGrad>(&node);
  return accumulator != nullptr ? &accumulator->variable : nullptr;
}

NodePtr existing_accumulator(const at::Tensor& leaf) {
  auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  if (meta == nullptr) return {};
  const std::lock_guard lock(meta->mutex_);
  return meta->grad_accumulator_.lock();
}

NodePtr accumulator_of(const at::Tensor& leaf) {
  return leaf.is_leaf() ? torch::autograd::impl::grad_accumulator(leaf) : NodePtr();
}

Edge gradient_edge_of(const at::Tensor& tensor) {
  return torch::autograd::impl::gradient_edge(tensor);
}

void accumulate_gradient(const at::Tensor& leaf, at::Tensor& total, const at::Tensor& gradient) {
  torch::autograd::AccumulateGrad::accumulateGrad(
      leaf, total, gradient, /*num_expected_refs=*/1,
      [&](at::Tensor&& updated) { total = std::move(updated); });
}

void add_gradient_hook(const at::Tensor& tensor,
                       std::unique_ptr<torch::autograd::FunctionPreHook> hook) {
  torch::autograd::impl::add_hook(tensor, std::move(hook));
}

bool has_post_accumulate_hook(const at::Tensor& leaf) {
  return torch::autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

void run_post_accumulate_hook(const at::Tensor& leaf) {
  if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(leaf)) (*hook)(leaf);
}

// DDP's reducer is torch's only user of this kind of hook. The class is not exported.
bool has_ddp_hook(Node& accumulator) {
  return std::ranges::any_of(accumulator.post_hooks(), [](const auto& hook) {
    const torch::autograd::FunctionPostHook& each = *hook;
    return std::string_view(typeid(each).name()).find("LambdaPostHook") != std::string_view::npos;
  });
}

bool has_tangent(const at::Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0).defined();
}

bool is_batched_gradient(const at::Tensor& gradient) {
  const c10::DispatchKeySet keys = gradient.key_set();
  return keys.has(c10::DispatchKey::Batched) || keys.has(c10::DispatchKey::FuncTorchBatched);
}

}  // namespace gradwire
