#include "torch_internals/saved_variables.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <atomic>

#include "torch_internals/engine.h"
#include "torch_internals/private_member.h"
#include "torch_internals/saved_fields.h"

namespace gradwire {
namespace {

using SavedData = MemberTag<struct SavedDataName>;
using SavedVersion = MemberTag<struct SavedVersionName>;
using SavedHooks = MemberTag<struct SavedHooksName>;

std::atomic<void (*)(Node&, const SavedVisitor&)> python_saved_visitor = nullptr;

/// Saved-tensor hooks that ignore the saved tensor and unpack another.
class ReplacementHooks final : public torch::autograd::SavedVariableHooks {
 public:
  explicit ReplacementHooks(std::function<at::Tensor()> unpack) : unpack_(std::move(unpack)) {}

  void call_pack_hook(const at::Tensor& /*tensor*/) override {}
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  const std::function<at::Tensor()> unpack_;
};

}  // namespace

template struct ExposeMember<SavedData, &SavedVariable::data_>;
template struct ExposeMember<SavedVersion, &SavedVariable::saved_version_>;
template struct ExposeMember<SavedHooks, &SavedVariable::hooks_>;

void visit_saved(Node& node, const SavedVisitor& visit) {
  if (is_python_function(node)) {
    if (const auto visit_python = python_saved_visitor.load()) visit_python(node, visit);
    return;
  }
  const std::unique_lock lock(mutex_of(node), std::try_to_lock);
  if (!lock) return;
  // An operation in place on a view is wrapped in this node.
  const auto* wrapper = node_as<torch::autograd::CopySlices>(&node);
  if (wrapper == nullptr) {
    visit_saved_fields(node, visit);
  } else if (wrapper->fn) {
    visit_saved(*wrapper->fn, visit);
  }
}

void set_python_saved_visitor(void (*visit_python)(Node&, const SavedVisitor&)) {
  python_saved_visitor = visit_python;
}

const at::Tensor& data_of(const SavedVariable& saved) {
  return saved.*member(SavedData());
}

uint32_t saved_version_of(const SavedVariable& saved) {
  return saved.*member(SavedVersion());
}

void replace_saved(SavedVariable& saved, std::function<at::Tensor()> unpack) {
  saved.register_hooks(std::make_unique<ReplacementHooks>(std::move(unpack)));
}

bool is_held_by_hooks(const SavedVariable& saved) {
  const torch::autograd::SavedVariableHooks* hooks = (saved.*member(SavedHooks())).get();
  return hooks != nullptr && typeid(*hooks) != typeid(ReplacementHooks);
}

bool has_plain_storage(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.is_nested() && !tensor.is_meta() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

std::pair<size_t, size_t> byte_range_of(const at::Tensor& tensor) {
  return {tensor.storage_offset() * tensor.itemsize(),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                           tensor.storage_offset())};
}

at::Tensor with_storage(const at::Tensor& like, const c10::Storage& storage) {
  auto alias = like.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true);
  alias->set_storage_keep_dtype(storage);
  return at::Tensor(std::move(alias));
}

}  // namespace gradwire
