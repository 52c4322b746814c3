#include "autograd/grad_lock.h"

#include <algorithm>

#include "torch_internals/leaves.h"

namespace gradwire {
namespace {

thread_local GradLock* innermost_grad_lock = nullptr;

}  // namespace

GradLock::GradLock(const Environment& env)
    : lock_(env.grad_mutex), outer_(std::exchange(innermost_grad_lock, this)) {}

GradLock::~GradLock() {
  unlock_leaves();
  innermost_grad_lock = outer_;
}

void GradLock::lock_leaves(const std::vector<at::Tensor>& leaves) {
  const auto address = [](const NodePtr& node) { return node.get(); };
  std::vector<NodePtr> wanted;
  wanted.reserve(leaves.size());
  for (const at::Tensor& leaf : leaves) {
    if (NodePtr accumulator = accumulator_of(leaf)) wanted.push_back(std::move(accumulator));
  }
  std::ranges::sort(wanted, {}, address);
  wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
  for (const GradLock* outer = outer_; outer != nullptr; outer = outer->outer_) {
    std::erase_if(wanted, [&](const NodePtr& node) {
      return std::ranges::binary_search(outer->accumulators_, node.get(), {}, address);
    });
  }
  if (wanted.empty()) return;

  // An optimizer or a hook may run a backward pass of its own, which would wait for this thread.
  single_thread_.emplace();
  observer_.emplace(NodeObserver::Reach::kThread, [this](Node& node, bool /*inner*/) {
    if (leaf_of(node) != nullptr) unlock_leaves();
  });
  for (const NodePtr& accumulator : wanted) mutex_of(*accumulator).lock();
  accumulators_ = std::move(wanted);
}

void GradLock::unlock_leaves() {
  for (const NodePtr& accumulator : accumulators_) mutex_of(*accumulator).unlock();
  accumulators_.clear();
}

bool GradLock::is_held_by_this_thread() {
  return innermost_grad_lock != nullptr;
}

}  // namespace gradwire
