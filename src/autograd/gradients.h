#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace gradwire {

/// The gradients of this worker's leaves in one context. Thread-safe. Its methods may take the GIL
/// under their lock, so they must be called without it. On an accelerator, the default streams come
/// after every change, and a reader's streams after them.
class Gradients {
 public:
  /// Adds as autograd adds to `.grad`, and like it takes `gradient` over if nobody else has it.
  void add(const at::Tensor& leaf, const at::Tensor& gradient);
  void replace(const at::Tensor& leaf, at::Tensor gradient);

  /// Whether the leaf has had a gradient here, even if that has been cleared.
  bool holds(const at::Tensor& leaf);
  /// Undefined if the leaf has none.
  at::Tensor of(const at::Tensor& leaf);
  /// Leaves with their gradients, in the order in which they got them.
  std::vector<std::pair<at::Tensor, at::Tensor>> all();

 private:
  at::Tensor& entry(const at::Tensor& leaf) REQUIRES(mutex_);

  Mutex mutex_;
  std::vector<std::pair<at::Tensor, at::Tensor>> entries_ GUARDED_BY(mutex_);
  std::unordered_map<const void*, size_t> positions_ GUARDED_BY(mutex_);
};

/// A scope guard that sets the `.grad` of some leaves to their gradient in a context, or to none,
/// for code that knows only `.grad`. Its end restores the previous values.
class GradientsInPlace {
 public:
  GradientsInPlace(Gradients& gradients, std::vector<at::Tensor> leaves);
  GradientsInPlace(const GradientsInPlace&) = delete;
  GradientsInPlace& operator=(const GradientsInPlace&) = delete;
  ~GradientsInPlace();

  const std::vector<at::Tensor>& leaves() const { return leaves_; }

 private:
  const std::vector<at::Tensor> leaves_;
  std::vector<at::Tensor> previous_;
};

/// Runs `function` under GradientsInPlace. What it makes of those gradients stays in `gradients`.
void with_gradients_in_place(Gradients& gradients, const std::vector<at::Tensor>& leaves,
                             const std::function<void()>& function);

}  // namespace gradwire
