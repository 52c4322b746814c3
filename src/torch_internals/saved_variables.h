#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include <functional>
#include <utility>

#include "torch_internals/node_ptr.h"

/// The private interface to the tensors that autograd nodes save, and to their memory and versions.
/// The tests are in tests/cpp/torch_internals/saved_variables_test.cpp.
namespace gradwire {

using torch::autograd::SavedVariable;

using SavedVisitor = std::function<void(SavedVariable&)>;
/// Visits the tensors that `node` has saved, under the lock that guards them. It visits none if the
/// node is running, or is a custom Function of C++, which keeps them private.
void visit_saved(Node& node, const SavedVisitor& visit);
/// Tells `visit_saved` how to reach the saved tensors of Python's custom Functions.
void set_python_saved_visitor(void (*visit_python)(Node&, const SavedVisitor&));

/// Undefined if the tensor has been freed or replaced, or if saved-tensor hooks hold it.
const at::Tensor& data_of(const SavedVariable& saved);
/// The version that the tensor had when it was saved.
uint32_t saved_version_of(const SavedVariable& saved);

/// Drops the saved tensor. Its node uses the result of `unpack` instead, with no check of versions.
void replace_saved(SavedVariable& saved, std::function<at::Tensor()> unpack);
/// Whether saved-tensor hooks hold the tensor, as under a checkpoint. `replace_saved` adds none.
bool is_held_by_hooks(const SavedVariable& saved);

/// A handle on the counter of a tensor's in-place changes. It holds no reference to the tensor.
class VersionCounter {
 public:
  /// `tensor` must not be an inference tensor.
  explicit VersionCounter(const at::Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()) {}

  uint32_t current() const { return counter_.current_version(); }
  void increment() { counter_.bump(); }

 private:
  c10::VariableVersion counter_;
};

/// Whether `tensor` is dense and has memory of its own, unlike a sparse tensor or a DTensor.
bool has_plain_storage(const at::Tensor& tensor);
/// The offsets of the first byte of `tensor` in its storage, and of the end of its last element.
std::pair<size_t, size_t> byte_range_of(const at::Tensor& tensor);
/// A tensor with the shape, strides and flags of `like`, on other memory.
at::Tensor with_storage(const at::Tensor& like, const c10::Storage& storage);

/// A key that is equal for the handles of one storage, for as long as one of them lives.
inline const void* storage_key_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

}  // namespace gradwire
