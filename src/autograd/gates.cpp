#include "autograd/gates.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/engine.h>

#include <tuple>

namespace gradwire {
namespace {

/// An autograd node that runs a function. It has sequence number 0, and so comes last.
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

/// The policy that picks the Send whose gradient the next gate returns.
class GradientSelector {
 public:
  GradientSelector(Pass& pass, const std::vector<Send*>& sends) : pass_(pass) {
    for (Send* send : sends) waiting_.emplace(send->remote_edge.send.id, send);
    if (!pass.options.deterministic) return;
    by_depth_ = sends;
    std::ranges::sort(by_depth_, {}, [](const Send* send) { return send->remote_edge.depth; });
  }

  std::pair<const Send*, IncomingMessage> next() {
    Pass::Arrival arrival = pass_.options.deterministic ? next_in_fixed_order() : pass_.take_any();
    const auto send = waiting_.extract(arrival.send);
    if (!send) throw ProtocolError("a gradient that nothing waits for");
    return {send.mapped(), std::move(arrival.incoming)};
  }

 private:
  /// Waits for all the deepest Sends, which cannot deadlock since their gradients depend only on
  /// deeper ones, and takes them in an order that does not depend on timing.
  Pass::Arrival next_in_fixed_order() {
    if (level_.empty()) {
      const uint64_t depth = by_depth_.back()->remote_edge.depth;
      for (; !by_depth_.empty() && by_depth_.back()->remote_edge.depth == depth;
           by_depth_.pop_back()) {
        level_.push_back(pass_.take(by_depth_.back()->remote_edge.send.id));
      }
      std::ranges::sort(
          level_, {}, [](const Pass::Arrival& each) { return std::tuple(each.from, each.order); });
    }
    Pass::Arrival arrival = std::move(level_.back());
    level_.pop_back();
    return arrival;
  }

  Pass& pass_;
  std::unordered_map<GlobalId, const Send*> waiting_;
  std::vector<Send*> by_depth_;
  std::vector<Pass::Arrival> level_;
};

/// Given outputs, the engine runs only what leads to them, and them not. This makes it run `ends`,
/// and keep nothing of theirs. It is safe from the first node of a task that has one thread.
void execute_instead_of_capturing(const edge_list& ends) {
  using Needs = std::unordered_map<Node*, torch::autograd::GraphTask::ExecInfo>;
  auto& needs = const_cast<Needs&>(*torch::autograd::get_current_graph_task_exec_info());
  for (const Edge& end : ends) {
    auto& need = needs.at(end.function.get());
    need.needed_ = true;
    need.captures_.reset();
  }
}

variable_list execute(edge_list edges, CallbackNode::Body body, const PassOptions& options,
                      const edge_list& outputs) {
  const at::Tensor token(at::detail::empty_cpu({}, at::kFloat));
  const NodePtr start =
      make_node<CallbackNode>("gradwire::Start", std::move(edges), std::move(body));
  start->add_input_metadata(token);
  const SingleThreadGuard single_thread;  // so that a gate can wait for the queue to run dry
  return torch::autograd::Engine::get_default_engine().execute(
      {Edge(start, 0)}, {token}, options.keep_graph, options.create_graph,
      /*accumulate_grad=*/outputs.empty(), outputs);
}

}  // namespace

void run_gated(Pass& pass, const LocalSubgraph& subgraph, const edge_list& roots,
               variable_list gradients, Capture* capture, const GateHooks& hooks) {
  if (roots.empty() && subgraph.sends.empty()) return;

  GradientSelector selector(pass, subgraph.sends);
  const CallbackNode::Body run_gate = [&](Node& gate) {
    auto [send, incoming] = selector.next();
    gate.next_edges().front() = send->next_edge(0);  // set_next_edges would assert
    variable_list gradient;
    gradient.push_back(hooks.open_gradient(std::move(incoming)));
    return gradient;
  };
  edge_list edges = roots;
  for (const Send* send : subgraph.sends) {
    NodePtr gate =
        make_node<CallbackNode>("gradwire::Gate", send->next_edges(), std::cref(run_gate));
    const uint32_t input = gate->add_input_metadata(Node::undefined_input{});
    edges.emplace_back(std::move(gate), input);
  }
  gradients.resize(edges.size());

  edge_list executed;
  edge_list outputs;
  if (capture != nullptr) {
    executed = capture->executed();
    outputs = capture->captured();
  } else if (pass.options.wanted) {
    std::ranges::copy_if(subgraph.ends, std::back_inserter(executed), [](const Edge& end) {
      return node_as<Recv>(end.function.get()) != nullptr;
    });
  }
  outputs.insert(outputs.end(), executed.begin(), executed.end());

  const auto start = [&](Node&) {
    hooks.on_start(torch::autograd::get_current_graph_task_id());
    execute_instead_of_capturing(executed);
    return std::move(gradients);
  };
  const variable_list results = execute(std::move(edges), start, pass.options, outputs);
  if (capture != nullptr) capture->finish(results, pass.options.create_graph);
}

void flush_engine_queue() {
  execute({}, [](Node&) { return variable_list(); }, PassOptions{}, {});
}

}  // namespace gradwire
