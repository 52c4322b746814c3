#pragma once

#include <memory>

#include "torch_internals/node_ptr.h"

/// The private interface between torch's tensors and their autograd nodes. An accumulator is the
/// node that adds to a leaf's `.grad`. The tests are in tests/cpp/torch_internals/leaves_test.cpp.
namespace gradwire {

/// The leaf of an accumulator. Null for any other node.
const at::Tensor* leaf_of(Node& node);
/// The accumulator of `leaf`. Null unless some graph holds it.
NodePtr existing_accumulator(const at::Tensor& leaf);
/// The same, but made if need be. Null if `leaf` needs no gradient or is no leaf.
NodePtr accumulator_of(const at::Tensor& leaf);
/// The edge to the `grad_fn` of `tensor`, or to its accumulator.
Edge gradient_edge_of(const at::Tensor& tensor);

/// Adds `gradient` to `total` as an accumulator adds to `.grad`. An undefined `total` takes over
/// the memory of a `gradient` that has no other handle.
void accumulate_gradient(const at::Tensor& leaf, at::Tensor& total, const at::Tensor& gradient);

/// Adds a hook that runs before the gradient of `tensor` is used or captured.
void add_gradient_hook(const at::Tensor& tensor,
                       std::unique_ptr<torch::autograd::FunctionPreHook> hook);
bool has_post_accumulate_hook(const at::Tensor& leaf);
void run_post_accumulate_hook(const at::Tensor& leaf);
/// Whether the reducer of a DistributedDataParallel module waits for this accumulator.
bool has_ddp_hook(Node& accumulator);

/// Whether `tensor` is a dual tensor of forward-mode differentiation.
bool has_tangent(const at::Tensor& tensor);
/// Whether `gradient` is a batch of gradients under vmap.
bool is_batched_gradient(const at::Tensor& gradient);

/// A weak handle of a tensor.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor) : impl_(tensor.getIntrusivePtr()) {}

  /// Undefined once the tensor has been freed.
  at::Tensor lock() const { return at::Tensor(impl_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

}  // namespace gradwire
