#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "torch_internals/node_ptr.h"

/// The private interface of torch's autograd engine. A task is one call of the engine. Each
/// assumption about the engine's behaviour has a test in tests/cpp/torch_internals/engine_test.cpp.
namespace gradwire {

/// An autograd node that runs a function. It has sequence number 0, and so runs last.
class CallbackNode final : public Node {
 public:
  using Body = std::function<variable_list(Node&)>;

  CallbackNode(const char* name, edge_list edges, Body body)
      : Node(0, std::move(edges)), name_(name), body_(std::move(body)) {}

  std::string name() const override { return name_; }

 private:
  variable_list apply(variable_list&& /*inputs*/) override { return body_(*this); }

  const char* const name_;
  const Body body_;
};

/// A scope guard that makes this thread's tasks run an accelerator's nodes on this thread too.
class SingleThreadGuard {
 public:
  SingleThreadGuard();
  SingleThreadGuard(const SingleThreadGuard&) = delete;
  SingleThreadGuard& operator=(const SingleThreadGuard&) = delete;
  ~SingleThreadGuard();

 private:
  const bool before_;
};

/// Whether this thread's tasks run an accelerator's nodes on torch's device threads.
bool device_threads_enabled();

/// In a forked process, Python's torch destroys and rebuilds its engine on first use, with no lock.
/// Call this before two tasks can start at once.
void initialize_engine();

/// Runs a task on this thread alone. Its root is a CallbackNode, whose `start` returns the
/// gradients for `edges`. Returns the gradients of `outputs`, or with none accumulates in `.grad`.
variable_list run_task(edge_list edges, CallbackNode::Body start, const edge_list& outputs = {},
                       bool keep_graph = false, bool create_graph = false);

/// The id of the task that this thread is running. Negative if there is none.
int running_task_id();

// The functions from here to `queue_final_callback` need a running task.

bool running_task_keeps_graph();
/// Whether the task has inputs, as under `autograd.grad`, and runs only the nodes that lead there.
bool running_task_has_inputs();
/// Those of the task's inputs that lead to no other input.
std::vector<Node*> running_task_last_inputs();
/// The nodes that the task executes, in no order. `running` is one of them.
std::vector<Node*> running_task_nodes(Node& running);

/// torch captures the gradients of a task's outputs and does not execute those nodes. This makes
/// the task execute `outputs` and capture nothing for them. Only the `start` of `run_task` may call
/// it.
void execute_instead_of_capturing(const edge_list& outputs);

/// Replaces the only edge of the running node. The task must have counted a dependency on the new
/// target through some node that does not use it.
void redirect_running_node(Node& node, Edge edge);

/// Runs `callback` when the task ends, and throws from the task what it throws. A task that fails
/// destroys the callback without running it.
void queue_final_callback(std::function<void()> callback);

/// Of the nodes that are ready, the engine runs the one with the highest priority, which torch
/// calls the sequence number.
inline uint64_t priority_of(const Node& node) {
  return node.sequence_nr();
}
inline void set_priority(Node& node, uint64_t priority) {
  node.set_sequence_nr(priority);
}
/// The length of the longest path from `node` to a node without edges.
inline uint64_t height_of(const Node& node) {
  return node.topological_nr();
}

/// The mutex that a built-in node holds while it reads its saved tensors, and that an accumulator
/// holds while it adds to `.grad`.
std::mutex& mutex_of(Node& node);

/// Whether `node` runs the backward of a custom Function, of either language.
bool is_custom_function(const Node& node);
bool is_python_function(const Node& node);

}  // namespace gradwire
