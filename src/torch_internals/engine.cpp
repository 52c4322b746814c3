#include "torch_internals/engine.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <string_view>

#include "torch_internals/private_member.h"

namespace gradwire {
namespace {

using torch::autograd::Engine;
using ExecInfo = std::unordered_map<Node*, torch::autograd::GraphTask::ExecInfo>;

using NodeMutex = MemberTag<struct NodeMutexName>;

const ExecInfo& running_exec_info() {
  return *torch::autograd::get_current_graph_task_exec_info();
}

bool type_name_has(const Node& node, std::string_view part) {
  return std::string_view(typeid(node).name()).find(part) != std::string_view::npos;
}

}  // namespace

template struct ExposeMember<NodeMutex, &Node::mutex_>;

SingleThreadGuard::SingleThreadGuard() : before_(device_threads_enabled()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

SingleThreadGuard::~SingleThreadGuard() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(before_);
}

bool device_threads_enabled() {
  return c10::AutogradState::get_tls_state().get_multithreading_enabled();
}

void initialize_engine() {
  Engine::get_default_engine();
}

variable_list run_task(edge_list edges, CallbackNode::Body start, const edge_list& outputs,
                       bool keep_graph, bool create_graph) {
  const at::Tensor token(at::detail::empty_cpu({}, at::kFloat));
  const NodePtr root =
      make_node<CallbackNode>("gradwire::Start", std::move(edges), std::move(start));
  root->add_input_metadata(token);
  const SingleThreadGuard single_thread;
  return Engine::get_default_engine().execute({Edge(root, 0)}, {token}, keep_graph, create_graph,
                                              /*accumulate_grad=*/outputs.empty(), outputs);
}

int running_task_id() {
  return torch::autograd::get_current_graph_task_id();
}

bool running_task_keeps_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

bool running_task_has_inputs() {
  return !running_exec_info().empty();
}

std::vector<Node*> running_task_last_inputs() {
  const ExecInfo& exec_info = running_exec_info();
  const auto gets_gradient = [&](const Edge& edge) {
    const auto entry = exec_info.find(edge.function.get());
    return entry != exec_info.end() && entry->second.should_execute();
  };
  std::vector<Node*> inputs;
  for (const auto& [node, info] : exec_info) {
    if (info.should_execute() && std::ranges::none_of(node->next_edges(), gets_gradient)) {
      inputs.push_back(node);
    }
  }
  return inputs;
}

std::vector<Node*> running_task_nodes(Node& running) {
  const auto& in_graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
  std::vector<Node*> nodes(in_graph.begin(), in_graph.end());
  if (!in_graph.contains(&running)) nodes.push_back(&running);  // the root is not listed
  const ExecInfo& exec_info = running_exec_info();
  if (exec_info.empty()) return nodes;
  std::erase_if(nodes, [&](Node* node) {
    const auto entry = exec_info.find(node);
    return entry == exec_info.end() || !entry->second.needed_;
  });
  return nodes;
}

void execute_instead_of_capturing(const edge_list& outputs) {
  auto& exec_info = const_cast<ExecInfo&>(running_exec_info());
  for (const Edge& output : outputs) {
    auto& info = exec_info.at(output.function.get());
    info.needed_ = true;
    info.captures_.reset();
  }
}

void redirect_running_node(Node& node, Edge edge) {
  node.next_edges().front() = std::move(edge);  // set_next_edges asserts on a node with a parent
}

void queue_final_callback(std::function<void()> callback) {
  Engine::get_default_engine().queue_callback(std::move(callback));
}

std::mutex& mutex_of(Node& node) {
  return node.*member(NodeMutex());
}

bool is_python_function(const Node& node) {
  return type_name_has(node, "6PyNode");
}

bool is_custom_function(const Node& node) {
  return is_python_function(node) || type_name_has(node, "7CppNode");
}

}  // namespace gradwire
