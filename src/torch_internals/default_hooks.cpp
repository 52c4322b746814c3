#include "torch_internals/default_hooks.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>

namespace gradwire {

bool has_default_saved_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

PyObject* innermost_pack_hook() {
  if (!has_default_saved_hooks()) return nullptr;
  const auto hooks = at::SavedTensorDefaultHooks::get_hooks();
  return hooks ? hooks->first.ptr(&hooks->first.pyinterpreter()) : nullptr;
}

std::function<at::Tensor()> save_with_default_hooks(const at::Tensor& tensor) {
  auto saved = std::make_shared<torch::autograd::SavedVariable>(tensor, /*is_output=*/false);
  return [saved = std::move(saved)] { return saved->unpack(); };
}

}  // namespace gradwire
