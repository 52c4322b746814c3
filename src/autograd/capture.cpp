#include "autograd/capture.h"

#include <algorithm>

#include "autograd/grad_lock.h"
#include "torch_internals/engine.h"

namespace gradwire {
namespace {

/// Whether the engine runs a custom Function or a hook for `node`. A Capture itself runs the hooks
/// on an accumulator node.
bool runs_user_code(Node& node) {
  if (is_custom_function(node) || !node.tensor_pre_hooks().empty()) return true;
  return leaf_of(node) == nullptr && !(node.pre_hooks().empty() && node.post_hooks().empty());
}

/// FSDP computes with a gathered copy of each parameter. It moves the copy's `.grad` to the
/// parameter's shard, and frees the copy's memory, before the pass ends.
bool has_been_resharded(const at::Tensor& leaf) {
  return leaf.layout() == at::kStrided && leaf.has_storage() && !leaf.is_nested() &&
         leaf.numel() > 0 && leaf.storage().nbytes() == 0;
}

}  // namespace

Capture::Capture(const Environment& env, const LocalSubgraph& subgraph, Gradients& gradients,
                 const FindReplicated& find_replicated)
    : env_(env), gradients_(gradients) {
  if (std::ranges::any_of(subgraph.others, [](Node* node) { return runs_user_code(*node); })) {
    observer_.emplace(NodeObserver::Reach::kThread, [this](Node& node, bool /*inner*/) {
      if (!task_) task_ = running_task_id();
      const at::Tensor* leaf = leaf_of(node);
      if (leaf != nullptr && running_task_id() != *task_) written_.emplace_back(*leaf);
    });
  }
  std::vector<at::Tensor> replicated;
  for (const Edge& end : subgraph.ends) {
    const at::Tensor* leaf = leaf_of(*end.function);
    const bool ordinary_leaf = leaf != nullptr && !has_ddp_hook(*end.function);
    (ordinary_leaf ? captured_ : executed_).push_back(end);
    if (leaf != nullptr && !ordinary_leaf) replicated.push_back(*leaf);
  }
  if (replicated.empty()) return;
  // DDP also writes the parameters that only other ranks used.
  for (Node* node : find_replicated ? subgraph.others : std::vector<Node*>()) {
    std::ranges::move(find_replicated(*node), std::back_inserter(replicated));
  }
  replicated_.emplace(gradients, std::move(replicated));
}

void Capture::finish(const variable_list& results, bool create_graph) {
  refuse_writers_of_grad();
  const c10::AutoGradMode grad_mode(create_graph);
  for (size_t i = 0; i < captured_.size(); ++i) {
    accumulate(*captured_[i].function, results[i]);
  }
  if (!replicated_) return;
  for (const at::Tensor& leaf : replicated_->leaves()) {
    const at::Tensor& gradient = leaf.grad();
    // A view is of one of DDP's buckets, which the next step overwrites.
    if (gradient.defined())
      gradients_.replace(leaf, gradient.is_view() ? gradient.clone() : gradient);
  }
}

void Capture::refuse_writers_of_grad() {
  // An inner pass over tensors that it made itself, and has dropped, loses nothing.
  for (const WeakTensor& each : std::exchange(written_, {})) {
    const at::Tensor leaf = each.lock();
    if (!leaf.defined() || !leaf.requires_grad()) continue;
    throw Error(
        "a hook or a custom autograd Function ran a pass of its own, which wrote the `.grad` "
        "of a parameter and not its gradient in the context. Use loss.backward() and step() "
        "without the context");
  }
  for (const Edge& end : captured_) {
    if (!has_been_resharded(*leaf_of(*end.function))) continue;
    throw Error(
        "an FSDP module cannot keep its gradients in a context, since it reads and writes `.grad` "
        "itself. Use loss.backward() and step() without the context");
  }
}

/// Does what the engine does around an accumulator that it runs.
void Capture::accumulate(Node& accumulator, const at::Tensor& gradient) {
  const at::Tensor& leaf = *leaf_of(accumulator);
  const auto add = [&](const at::Tensor& total) {
    if (!total.defined() || !leaf.requires_grad()) return false;
    gradients_.add(leaf, total);
    return true;
  };
  if (accumulator.pre_hooks().empty() && accumulator.post_hooks().empty() &&
      !has_post_accumulate_hook(leaf)) {
    add(gradient);
    return;
  }
  variable_list inputs{gradient};
  for (const auto& hook : accumulator.pre_hooks()) inputs = (*hook)(inputs);
  const bool added = add(inputs.front());
  if (accumulator.post_hooks().empty() && !has_post_accumulate_hook(leaf)) return;
  GradLock lock(env_);
  lock.lock_leaves({leaf});
  with_gradients_in_place(gradients_, {leaf}, [&] {
    if (added) run_post_accumulate_hook(leaf);
    for (const auto& hook : accumulator.post_hooks()) (*hook)({}, inputs);
  });
}

}  // namespace gradwire
