#include "torch_internals/node_observer.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "torch_internals/engine.h"

namespace gradwire {
namespace {

using Reach = NodeObserver::Reach;
using Observers = std::vector<std::shared_ptr<const NodeObserver::Function>>;

/// The observers of one reach, behind one of torch's RecordFunction callbacks.
struct ObserverList {
  Observers copy() {
    const MutexLock lock(mutex);
    return observers;
  }

  Mutex mutex;
  Observers observers GUARDED_BY(mutex);
  at::CallbackHandle handle GUARDED_BY(mutex) = 0;
};

ObserverList& observer_list(Reach reach) {
  if (reach == Reach::kThread) {
    thread_local ObserverList of_thread;
    return of_thread;
  }
  static auto& of_process = *new ObserverList();  // never freed, since tasks may outlive `main`
  static auto& of_roots = *new ObserverList();
  return reach == Reach::kProcess ? of_process : of_roots;
}

void notify_observers(Reach reach, Node& node, bool inner) {
  for (const auto& observer : observer_list(reach).copy()) {
    try {
      (*observer)(node, inner);
    } catch (const std::exception&) {  // torch would only log it
      queue_final_callback([error = std::current_exception()] { std::rethrow_exception(error); });
    }
  }
}

template <Reach kReach>
at::RecordFunctionCallback node_callback() {
  thread_local int depth = 0;  // the number of observed nodes that this thread is inside
  const auto before = [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
    const bool inner = depth++ > 0;
    if (const NodePtr node = torch::autograd::get_current_node()) {
      notify_observers(kReach, *node, inner);
    }
    return nullptr;
  };
  const auto after = [](const at::RecordFunction&, at::ObserverContext*) { --depth; };
  return at::RecordFunctionCallback(before, after).scopes({at::RecordScope::BACKWARD_FUNCTION});
}

/// The engine opens a range in the operators' scope for each node that it takes from its queue.
std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& record) {
  if (!std::string_view(record.name()).starts_with("autograd::engine::evaluate_function")) {
    return nullptr;
  }
  const NodePtr node = torch::autograd::get_current_node();
  if (node && !torch::autograd::get_current_graph_task_nodes_in_graph()->contains(node.get())) {
    notify_observers(Reach::kRoots, *node, /*inner=*/false);
  }
  return nullptr;
}

at::CallbackHandle add_record_callback(Reach reach) {
  if (reach == Reach::kThread) return at::addThreadLocalCallback(node_callback<Reach::kThread>());
  if (reach == Reach::kProcess) return at::addGlobalCallback(node_callback<Reach::kProcess>());
  return at::addGlobalCallback(
      at::RecordFunctionCallback(before_operator).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace

NodeObserver::NodeObserver(Reach reach, Function function)
    : reach_(reach), function_(std::make_shared<const Function>(std::move(function))) {
  ObserverList& list = observer_list(reach);
  const MutexLock lock(list.mutex);
  if (list.observers.empty()) list.handle = add_record_callback(reach);
  list.observers.push_back(function_);
}

NodeObserver::~NodeObserver() {
  ObserverList& list = observer_list(reach_);
  const MutexLock lock(list.mutex);
  std::erase(list.observers, function_);
  if (list.observers.empty()) at::removeCallback(list.handle);
}

}  // namespace gradwire
