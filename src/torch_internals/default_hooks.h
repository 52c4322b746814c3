#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/python_stub.h>

#include <functional>

/// A thread's stack of saved-tensor hooks, which `saved_tensors_hooks` and checkpoints push on.
///
/// Assumes that a SavedVariable packs its tensor with the innermost hooks when it is made.
namespace gradwire {

bool has_default_saved_hooks();

/// A borrowed reference, or null if no hooks apply. Needs the GIL.
PyObject* innermost_pack_hook();

/// Saves `tensor` as an operator does. The result unpacks it.
std::function<at::Tensor()> save_with_default_hooks(const at::Tensor& tensor);

}  // namespace gradwire
