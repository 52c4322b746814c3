#include "autograd/gates.h"

#include <tuple>

#include "torch_internals/engine.h"

namespace gradwire {
namespace {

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

}  // namespace

void run_gated(Pass& pass, const LocalSubgraph& subgraph, const edge_list& roots,
               variable_list gradients, Capture* capture, const GateHooks& hooks) {
  if (roots.empty() && subgraph.sends.empty()) return;

  GradientSelector selector(pass, subgraph.sends);
  const CallbackNode::Body run_gate = [&](Node& gate) {
    auto [send, incoming] = selector.next();
    redirect_running_node(gate, send->next_edge(0));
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
    hooks.on_start(running_task_id());
    execute_instead_of_capturing(executed);
    return std::move(gradients);
  };
  // The task has one thread, so a gate runs only when no other node is ready.
  const variable_list results = run_task(std::move(edges), start, outputs, pass.options.keep_graph,
                                         pass.options.create_graph);
  if (capture != nullptr) capture->finish(results, pass.options.create_graph);
}

void flush_engine_queue() {
  run_task({}, [](Node&) { return variable_list(); });
}

}  // namespace gradwire
