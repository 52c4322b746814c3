#include "autograd/capture.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <string_view>

namespace gradwire {
namespace {

using torch::autograd::AccumulateGrad;

/// DDP's reducer is torch's only user of this kind of hook. The class is not exported.
bool is_replicated(Node& accumulator) {
  return std::ranges::any_of(accumulator.post_hooks(), [](const auto& hook) {
    const torch::autograd::FunctionPostHook& each = *hook;
    return std::string_view(typeid(each).name()).find("LambdaPostHook") != std::string_view::npos;
  });
}

/// Does what the engine does around an accumulator that it runs.
void accumulate(AccumulateGrad& node, const at::Tensor& gradient, Gradients& gradients) {
  const auto add = [&](const at::Tensor& total) {
    if (total.defined() && node.variable.requires_grad()) gradients.add(node.variable, total);
  };
  if (node.pre_hooks().empty() && node.post_hooks().empty()) return add(gradient);
  variable_list inputs{gradient};
  for (const auto& hook : node.pre_hooks()) inputs = (*hook)(inputs);
  add(inputs.front());
  for (const auto& hook : node.post_hooks()) (*hook)({}, inputs);
}

}  // namespace

Capture::Capture(const Part& part, Gradients& gradients, const FindReplicated& find_replicated)
    : gradients_(gradients) {
  std::vector<at::Tensor> replicated;
  for (const Edge& end : part.ends) {
    auto* accumulator = node_as<AccumulateGrad>(end.function.get());
    const bool ordinary_leaf = accumulator != nullptr && !is_replicated(*accumulator);
    (ordinary_leaf ? captured_ : executed_).push_back(end);
    if (accumulator != nullptr && !ordinary_leaf) replicated.push_back(accumulator->variable);
  }
  if (replicated.empty()) return;
  // DDP also writes the parameters that only other ranks used.
  for (Node* node : find_replicated ? part.others : std::vector<Node*>()) {
    std::ranges::move(find_replicated(*node), std::back_inserter(replicated));
  }
  replicated_.emplace(gradients, std::move(replicated));
}

void Capture::finish(const variable_list& results, bool create_graph) {
  const c10::AutoGradMode grad_mode(create_graph);
  for (size_t i = 0; i < captured_.size(); ++i) {
    accumulate(static_cast<AccumulateGrad&>(*captured_[i].function), results[i], gradients_);
  }
  if (!replicated_) return;
  for (const at::Tensor& leaf : replicated_->leaves()) {
    const at::Tensor& gradient = leaf.grad();
    // A view is of one of DDP's buckets, which the next step overwrites.
    if (gradient.defined())
      gradients_.replace(leaf, gradient.is_view() ? gradient.clone() : gradient);
  }
}

}  // namespace gradwire
