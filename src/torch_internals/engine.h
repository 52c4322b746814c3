#pragma once

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <functional>
#include <mutex>
#include <vector>

#include "torch_internals/node_ptr.h"

/// What gradwire needs from torch's autograd engine beyond its public interface. Each assumption
/// about the engine's behaviour has a test in tests/cpp/autograd/torch_engine_test.cpp.
namespace gradwire {

using torch::autograd::SavedVariable;

/// The mutex that a built-in node holds while it reads its saved tensors, and that an accumulator
/// holds while it adds to `.grad`.
std::mutex& mutex_of(Node& node);

/// The leaf of an accumulator. Null for any other node.
const at::Tensor* leaf_of(Node& node);
/// The accumulator of `leaf`. Null unless some graph holds it.
NodePtr existing_accumulator(const at::Tensor& leaf);
/// The same, but made if need be. Null if `leaf` needs no gradient or is no leaf.
NodePtr accumulator_of(const at::Tensor& leaf);
bool has_post_accumulate_hook(const at::Tensor& leaf);
void run_post_accumulate_hook(const at::Tensor& leaf);

/// Whether `node` runs the backward of a custom Function, of either language.
bool is_custom_function(const Node& node);
bool is_python_function(const Node& node);

using SavedVisitor = std::function<void(SavedVariable&)>;
/// Visits the tensors that `node` has saved, under the lock that guards them. It visits none if the
/// node is running, or is a custom Function of C++, which keeps them private.
void visit_saved(Node& node, const SavedVisitor& visit);
/// Tells `visit_saved` how to reach those of Python's custom Functions.
void set_python_saved_visitor(void (*visit_python)(Node&, const SavedVisitor&));

/// Undefined if the tensor has been freed, or lies with saved-tensor hooks.
const at::Tensor& data_of(const SavedVariable& saved);
/// The version that the tensor had when it was saved.
uint32_t version_of(const SavedVariable& saved);
/// The hooks that hold the tensor. Null if there are none.
const torch::autograd::SavedVariableHooks* hooks_of(const SavedVariable& saved);

/// A tensor with the shape, strides and flags of `like`, on other memory.
at::Tensor with_storage(const at::Tensor& like, const c10::Storage& storage);

/// Makes the passes that this thread starts run an accelerator's nodes on this thread too.
class SingleThreadGuard {
 public:
  SingleThreadGuard() { state().set_multithreading_enabled(false); }
  SingleThreadGuard(const SingleThreadGuard&) = delete;
  SingleThreadGuard& operator=(const SingleThreadGuard&) = delete;
  ~SingleThreadGuard() { state().set_multithreading_enabled(before_); }

 private:
  static c10::AutogradState& state() { return c10::AutogradState::get_tls_state(); }

  const bool before_ = state().get_multithreading_enabled();
};

/// Calls a function before each node that the engine runs. The function is told whether the node is
/// part of an inner pass, which another node started. It cannot stop the node: what it throws, the
/// pass throws when it ends.
class NodeObserver {
 public:
  using Function = std::function<void(Node&, bool inner)>;
  /// kThread sees the passes that the constructing thread starts, and must end on that thread.
  enum class Reach : uint8_t { kThread, kProcess };

  NodeObserver(Reach reach, Function function);
  NodeObserver(const NodeObserver&) = delete;
  NodeObserver& operator=(const NodeObserver&) = delete;
  ~NodeObserver();

 private:
  const Reach reach_;
  const std::shared_ptr<const Function> function_;
};

}  // namespace gradwire
