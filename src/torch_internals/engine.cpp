#include "torch_internals/engine.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <atomic>
#include <string_view>

#include "torch_internals/saved_fields.h"

namespace gradwire {
namespace {

/// An explicit instantiation may name a private member. This one hands it out as `member(Tag())`.
template <class Tag, auto kMember>
struct Expose {
  friend constexpr auto member(Tag /*tag*/) { return kMember; }
};

#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif
struct NodeMutex {
  friend constexpr auto member(NodeMutex /*tag*/);
};
struct SavedData {
  friend constexpr auto member(SavedData /*tag*/);
};
struct SavedVersion {
  friend constexpr auto member(SavedVersion /*tag*/);
};
struct SavedHooks {
  friend constexpr auto member(SavedHooks /*tag*/);
};
#pragma GCC diagnostic pop
template struct Expose<NodeMutex, &Node::mutex_>;
template struct Expose<SavedData, &SavedVariable::data_>;
template struct Expose<SavedVersion, &SavedVariable::saved_version_>;
template struct Expose<SavedHooks, &SavedVariable::hooks_>;

std::atomic<void (*)(Node&, const SavedVisitor&)> python_saved_visitor = nullptr;

bool type_name_has(const Node& node, std::string_view part) {
  return std::string_view(typeid(node).name()).find(part) != std::string_view::npos;
}

using Observers = std::vector<std::shared_ptr<const NodeObserver::Function>>;

/// The observers of one reach, which share one of torch's RecordFunction callbacks.
struct ObserverList {
  std::mutex mutex;  // guards the rest
  Observers observers;
  at::CallbackHandle handle = 0;
};

template <NodeObserver::Reach kReach>
ObserverList& observer_list() {
  if constexpr (kReach == NodeObserver::Reach::kThread) {
    thread_local ObserverList list;
    return list;
  } else {
    static ObserverList& list = *new ObserverList();  // passes may outlive `main`
    return list;
  }
}

/// The number of observed nodes that this thread is inside.
template <NodeObserver::Reach kReach>
thread_local int node_depth = 0;

template <NodeObserver::Reach kReach>
std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*record*/) {
  const bool inner = node_depth<kReach> ++ > 0;
  const NodePtr node = torch::autograd::get_current_node();
  if (!node) return nullptr;
  ObserverList& list = observer_list<kReach>();
  std::unique_lock lock(list.mutex);
  const Observers observers = list.observers;
  lock.unlock();
  for (const auto& observer : observers) {
    try {
      (*observer)(*node, inner);
    } catch (const std::exception&) {  // torch would only log it
      torch::autograd::Engine::get_default_engine().queue_callback(
          [error = std::current_exception()] { std::rethrow_exception(error); });
    }
  }
  return nullptr;
}

template <NodeObserver::Reach kReach>
at::RecordFunctionCallback node_callback() {
  const auto after_node = [](const at::RecordFunction&, at::ObserverContext*) {
    --node_depth<kReach>;
  };
  return at::RecordFunctionCallback(before_node<kReach>, after_node)
      .scopes({at::RecordScope::BACKWARD_FUNCTION});
}

ObserverList& observer_list(NodeObserver::Reach reach) {
  using enum NodeObserver::Reach;
  return reach == kThread ? observer_list<kThread>() : observer_list<kProcess>();
}

}  // namespace

std::mutex& mutex_of(Node& node) {
  return node.*member(NodeMutex());
}

const at::Tensor* leaf_of(Node& node) {
  auto* accumulator = node_as<torch::autograd::AccumulateGrad>(&node);
  return accumulator != nullptr ? &accumulator->variable : nullptr;
}

NodePtr existing_accumulator(const at::Tensor& leaf) {
  auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  if (meta == nullptr) return {};
  const std::lock_guard lock(meta->mutex_);
  return meta->grad_accumulator_.lock();
}

NodePtr accumulator_of(const at::Tensor& leaf) {
  return leaf.is_leaf() ? torch::autograd::impl::grad_accumulator(leaf) : NodePtr();
}

bool has_post_accumulate_hook(const at::Tensor& leaf) {
  return torch::autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

void run_post_accumulate_hook(const at::Tensor& leaf) {
  if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(leaf)) (*hook)(leaf);
}

bool is_python_function(const Node& node) {
  return type_name_has(node, "6PyNode");
}

bool is_custom_function(const Node& node) {
  return is_python_function(node) || type_name_has(node, "7CppNode");
}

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

uint32_t version_of(const SavedVariable& saved) {
  return saved.*member(SavedVersion());
}

const torch::autograd::SavedVariableHooks* hooks_of(const SavedVariable& saved) {
  return (saved.*member(SavedHooks())).get();
}

at::Tensor with_storage(const at::Tensor& like, const c10::Storage& storage) {
  auto alias = like.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true);
  alias->set_storage_keep_dtype(storage);
  return at::Tensor(std::move(alias));
}

NodeObserver::NodeObserver(Reach reach, Function function)
    : reach_(reach), function_(std::make_shared<const Function>(std::move(function))) {
  ObserverList& list = observer_list(reach);
  const std::lock_guard lock(list.mutex);
  if (list.observers.empty()) {
    list.handle = reach == Reach::kThread
                      ? at::addThreadLocalCallback(node_callback<Reach::kThread>())
                      : at::addGlobalCallback(node_callback<Reach::kProcess>());
  }
  list.observers.push_back(function_);
}

NodeObserver::~NodeObserver() {
  ObserverList& list = observer_list(reach_);
  const std::lock_guard lock(list.mutex);
  std::erase(list.observers, function_);
  if (list.observers.empty()) at::removeCallback(list.handle);
}

}  // namespace gradwire
