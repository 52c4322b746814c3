#include "autograd/gradients.h"

#include "device/streams.h"
#include "torch_internals/identity.h"
#include "torch_internals/leaves.h"

namespace gradwire {

at::Tensor& Gradients::entry(const at::Tensor& leaf) {
  const auto [position, added] = positions_.emplace(identity_of(leaf), entries_.size());
  if (added) entries_.emplace_back(leaf, at::Tensor());
  return entries_[position->second].second;
}

void Gradients::add(const at::Tensor& leaf, const at::Tensor& gradient) {
  const MutexLock lock(mutex_);
  at::Tensor& total = entry(leaf);
  const bool on_device = !leaf.is_cpu();
  if (on_device) {
    wait_default_streams();
    record_current_stream(gradient);
    record_current_stream(total);
  }
  accumulate_gradient(leaf, total, gradient);
  if (on_device) join_default_streams();
}

void Gradients::replace(const at::Tensor& leaf, at::Tensor gradient) {
  const MutexLock lock(mutex_);
  std::swap(entry(leaf), gradient);
  if (!leaf.is_cpu()) join_default_streams();
}

bool Gradients::holds(const at::Tensor& leaf) {
  const MutexLock lock(mutex_);
  return positions_.contains(identity_of(leaf));
}

at::Tensor Gradients::of(const at::Tensor& leaf) {
  const MutexLock lock(mutex_);
  const auto position = positions_.find(identity_of(leaf));
  if (position == positions_.end()) return {};
  const at::Tensor& gradient = entries_[position->second].second;
  if (!leaf.is_cpu()) wait_default_streams();
  record_current_stream(gradient);
  return gradient;
}

std::vector<std::pair<at::Tensor, at::Tensor>> Gradients::all() {
  const MutexLock lock(mutex_);
  auto entries = entries_;
  std::erase_if(entries, [](const auto& entry) { return !entry.second.defined(); });  // cleared
  wait_default_streams();
  for (const auto& [leaf, gradient] : entries) record_current_stream(gradient);
  return entries;
}

GradientsInPlace::GradientsInPlace(Gradients& gradients, std::vector<at::Tensor> leaves)
    : leaves_(std::move(leaves)) {
  previous_.reserve(leaves_.size());
  for (const at::Tensor& leaf : leaves_) {
    previous_.push_back(std::exchange(leaf.mutable_grad(), gradients.of(leaf)));
  }
}

// Backwards, in case a leaf is listed twice.
GradientsInPlace::~GradientsInPlace() {
  for (size_t i = leaves_.size(); i-- > 0;) leaves_[i].mutable_grad() = std::move(previous_[i]);
}

void with_gradients_in_place(Gradients& gradients, const std::vector<at::Tensor>& leaves,
                             const std::function<void()>& function) {
  const GradientsInPlace in_place(gradients, leaves);
  std::vector<at::Tensor> before;
  before.reserve(leaves.size());
  for (const at::Tensor& leaf : leaves) before.push_back(leaf.mutable_grad());
  function();
  for (size_t i = 0; i < leaves.size(); ++i) {
    const at::Tensor& after = leaves[i].mutable_grad();
    if (!after.is_same(before[i])) gradients.replace(leaves[i], after);
  }
}

}  // namespace gradwire
