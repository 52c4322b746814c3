#include "torch_internals/engine.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <string>

#include "gradwire/error.h"
#include "support/checks.h"
#include "torch_internals/anomaly.h"
#include "torch_internals/leaves.h"

namespace gradwire::test {
namespace {

class TorchEngine : public testing::Test {
 protected:
  /// The edge to a new node that runs `body` and passes no gradient on.
  static Edge node_running(std::function<void(Node&)> body, edge_list edges = {}) {
    NodePtr node =
        make_node<CallbackNode>("test", std::move(edges), [body = std::move(body)](Node& self) {
          body(self);
          return variable_list(self.num_outputs());
        });
    node->add_input_metadata(Node::undefined_input{});
    return {std::move(node), 0};
  }

  /// The same for a node that appends `letter` to `log`.
  Edge node_logging(char letter, uint64_t priority, edge_list edges = {}) {
    Edge edge = node_running([this, letter](Node&) { log += letter; }, std::move(edges));
    set_priority(*edge.function, priority);
    return edge;
  }

  static variable_list no_gradients(Node& start) { return variable_list(start.num_outputs()); }

  const at::Tensor x = at::ones({2}).requires_grad_();
  const at::Tensor y = at::ones({2}).requires_grad_();
  std::string log;
};

TEST_F(TorchEngine, RunsTheReadyNodeWithTheHighestSequenceNumber) {
  const Edge waiting = node_logging('d', 9);
  run_task({node_logging('c', 0, {waiting}), node_logging('a', 7), node_logging('b', 3)},
           no_gradients);
  EXPECT_EQ(log, "abcd");
}

TEST_F(TorchEngine, RunsANodeOnceWhenAllItsEdgesHaveDeliveredNoGradient) {
  const Edge last = node_logging('c', 9);
  run_task({node_logging('a', 2, {last}), node_logging('b', 1, {last})}, no_gradients);
  EXPECT_EQ(log, "abc");
}

TEST_F(TorchEngine, ANodesHeightIsItsLongestPath) {
  const at::Tensor sum = x.sin().sin() + x;
  EXPECT_EQ(height_of(*accumulator_of(x)), 0);
  EXPECT_EQ(height_of(*sum.grad_fn()), 3);
}

TEST_F(TorchEngine, FollowsAnEdgeThatTheRunningNodeOverwrites) {
  const Edge first = node_logging('x', 9);
  const Edge second = node_logging('y', 9);
  const Edge early =
      node_running([&](Node& self) { redirect_running_node(self, second); }, {first});
  const Edge late = node_running([&](Node& self) { redirect_running_node(self, first); }, {second});
  set_priority(*early.function, 1);
  run_task({early, late}, no_gradients);
  EXPECT_EQ(log, "yx");
}

TEST_F(TorchEngine, CapturesAnOutputAndDoesNotExecuteIt) {
  const Edge output = gradient_edge_of(x);
  const auto start = [](Node&) { return variable_list{at::ones({2})}; };
  EXPECT_TRUE(run_task({output}, start, {output}).at(0).equal(at::ones({2})));
  EXPECT_FALSE(x.grad().defined());
}

TEST_F(TorchEngine, ExecutesAnOutputOnceTheRootHasEditedTheExecInfo) {
  const edge_list outputs{gradient_edge_of(x), gradient_edge_of(y)};
  const auto start = [&](Node&) {
    execute_instead_of_capturing({outputs[1]});
    return variable_list{at::ones({2}), at::ones({2})};
  };
  const variable_list captured = run_task(outputs, start, outputs);
  EXPECT_TRUE(captured.at(0).defined());
  EXPECT_FALSE(x.grad().defined());
  EXPECT_FALSE(captured.at(1).defined());
  EXPECT_TRUE(y.grad().defined());
}

TEST_F(TorchEngine, EachTaskHasAnIdAndTellsWhetherItKeepsItsGraph) {
  std::vector<int> ids;
  for (const bool keep_graph : {false, true}) {
    const auto start = [&](Node&) {
      ids.push_back(running_task_id());
      EXPECT_EQ(running_task_keeps_graph(), keep_graph);
      return variable_list();
    };
    run_task({}, start, {}, keep_graph);
  }
  EXPECT_LT(running_task_id(), 0);
  EXPECT_GE(ids.at(0), 0);
  EXPECT_NE(ids.at(0), ids.at(1));
}

TEST_F(TorchEngine, ListsTheNodesThatATaskExecutes) {
  const at::Tensor left = x.sin();
  const at::Tensor right = y.sin();
  const at::Tensor loss = (left + right).sum();
  std::vector<Node*> nodes;
  bool has_inputs = false;
  loss.register_hook([&nodes, &has_inputs, root = loss.grad_fn().get()](const at::Tensor&) {
    nodes = running_task_nodes(*root);
    has_inputs = running_task_has_inputs();
  });
  loss.backward({}, /*retain_graph=*/true);
  EXPECT_FALSE(has_inputs);
  EXPECT_EQ(nodes.size(), 6);

  torch::autograd::grad({loss}, {x});
  EXPECT_TRUE(has_inputs);
  EXPECT_EQ(nodes.size(), 3);
  EXPECT_EQ(std::ranges::count(nodes, left.grad_fn().get()), 1);
}

TEST_F(TorchEngine, ListsTheLastInputsOfATaskEvenIfItCannotReachThem) {
  const at::Tensor middle = x.sin();
  const at::Tensor loss = middle.sum();
  std::vector<Node*> inputs;
  loss.register_hook([&inputs](const at::Tensor&) { inputs = running_task_last_inputs(); });
  const NodePtr unreachable = accumulator_of(y);
  const std::vector<Node*> expected{accumulator_of(x).get(), unreachable.get()};

  torch::autograd::grad({loss}, {middle, x, y}, {}, true, false, /*allow_unused=*/true);
  EXPECT_TRUE(std::ranges::is_permutation(std::exchange(inputs, {}), expected));
  torch::autograd::backward({loss}, {}, true, false, {middle, x, y});
  EXPECT_TRUE(std::ranges::is_permutation(inputs, expected));
}

TEST_F(TorchEngine, RunsAFinalCallbackAfterTheLastNodeAndThrowsItsError) {
  const Edge queueing = node_running(
      [this](Node&) {
        queue_final_callback([this] {
          log += 'b';
          throw Error("from the callback");
        });
      },
      {node_logging('a', 0)});
  EXPECT_TRUE(throws<Error>("from the callback", [&] { run_task({queueing}, no_gradients); }));
  EXPECT_EQ(log, "ab");
}

TEST_F(TorchEngine, AFailedTaskDestroysItsFinalCallbackOnItsThreadWithoutRunningIt) {
  std::thread::id destroyed_on;
  const Edge failing = node_running([&](Node&) {
    const std::shared_ptr<void> held(nullptr,
                                     [&](void*) { destroyed_on = std::this_thread::get_id(); });
    queue_final_callback([this, held] { log += 'a'; });
    throw Error("from the node");
  });
  EXPECT_TRUE(throws<Error>("from the node", [&] { run_task({failing}, no_gradients); }));
  EXPECT_EQ(log, "");
  EXPECT_EQ(destroyed_on, std::this_thread::get_id());
}

TEST_F(TorchEngine, ATaskInheritsASingleThreadGuard) {
  bool enabled_inside = true;
  run_task({node_running([&](Node&) { enabled_inside = device_threads_enabled(); })}, no_gradients);
  EXPECT_FALSE(enabled_inside);
  EXPECT_TRUE(device_threads_enabled());
}

TEST_F(TorchEngine, ChecksForNanUntilTheLastAnomalyCheckEnds) {
  const auto pass = [this] { (x - 1).sqrt().mul(0).sum().backward(); };
  {
    const AnomalyCheck outer;
    { const AnomalyCheck inner; }
    EXPECT_TRUE(throws<std::exception>("returned nan", pass));
  }
  EXPECT_FALSE(AnomalyCheck::is_on());
  EXPECT_NO_THROW(pass());
}

struct CopyFunction : torch::autograd::Function<CopyFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& in) {
    return in.clone();
  }
  static variable_list backward(torch::autograd::AutogradContext* /*context*/, variable_list out) {
    return out;
  }
};

TEST_F(TorchEngine, TheNodeOfACustomFunctionIsKnownByItsTypesName) {
  EXPECT_TRUE(is_custom_function(*CopyFunction::apply(x).grad_fn()));
  EXPECT_FALSE(is_python_function(*CopyFunction::apply(x).grad_fn()));
  EXPECT_FALSE(is_custom_function(*x.sin().grad_fn()));
}

}  // namespace
}  // namespace gradwire::test
