#include "torch_internals/node_observer.h"

#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/autograd.h>

#include <string>
#include <thread>
#include <vector>

#include "gradwire/error.h"
#include "support/checks.h"
#include "torch_internals/engine.h"
#include "torch_internals/leaves.h"

namespace gradwire::test {
namespace {

class TorchNodeObserver : public testing::Test {
 protected:
  using Reach = NodeObserver::Reach;
  using Names = std::vector<std::string>;

  NodeObserver::Function note_names() {
    return [this](Node& node, bool inner) {
      const std::string name = leaf_of(node) != nullptr ? "leaf" : node.name();
      seen.push_back(inner ? "inner " + name : name);
    };
  }

  void backward_on_another_thread() const {
    std::thread([this] { x.sum().backward(); }).join();
  }

  const at::Tensor x = at::ones({2}).requires_grad_();
  Names seen;
};

TEST_F(TorchNodeObserver, SeesEachNodeOfItsThreadUntilItEnds) {
  {
    const NodeObserver observer(Reach::kThread, note_names());
    x.sin().sum().backward();
    backward_on_another_thread();
  }
  x.sum().backward();
  EXPECT_EQ(seen, (Names{"SumBackward0", "SinBackward0", "leaf"}));
}

TEST_F(TorchNodeObserver, SeesTheNodesOfOtherThreadsIfItsReachIsTheProcess) {
  const NodeObserver observer(Reach::kProcess, note_names());
  backward_on_another_thread();
  EXPECT_EQ(seen, (Names{"SumBackward0", "leaf"}));
}

TEST_F(TorchNodeObserver, RunsBeforeTheNodeAndOutsideItsMutex) {
  const NodeObserver observer(Reach::kThread, [this](Node& node, bool /*inner*/) {
    const std::unique_lock lock(mutex_of(node), std::try_to_lock);
    if (lock && !x.grad().defined()) seen.emplace_back("before");
  });
  x.sum().backward();
  EXPECT_EQ(seen, (Names{"before", "before"}));
}

TEST_F(TorchNodeObserver, TellsTheNodesOfAnInnerTask) {
  const at::Tensor loss = x.sum();
  const NodeObserver observer(Reach::kThread, note_names());
  run_task({}, [&](Node&) {
    loss.backward();
    return variable_list();
  });
  EXPECT_EQ(seen, (Names{"gradwire::Start", "inner SumBackward0", "inner leaf"}));
}

TEST_F(TorchNodeObserver, SeesEachTasksRootEvenIfNoNodeRuns) {
  const at::Tensor unused = at::ones({2}).requires_grad_();
  const NodeObserver observer(Reach::kRoots, note_names());
  x.sin().sum().backward();
  torch::autograd::backward({x.mean()}, {}, false, false, {unused});
  torch::autograd::backward({x.mean(), x.sum()}, {}, false, false, {unused});
  EXPECT_EQ(seen, (Names{"SumBackward0", "MeanBackward0", "torch::autograd::GraphRoot"}));
}

TEST_F(TorchNodeObserver, ItsErrorEndsTheTask) {
  for (const Reach reach : {Reach::kThread, Reach::kProcess, Reach::kRoots}) {
    const NodeObserver observer(reach, [](Node&, bool) { throw Error("from the observer"); });
    EXPECT_TRUE(throws<Error>("from the observer", [this] { x.sum().backward(); }));
  }
}

}  // namespace
}  // namespace gradwire::test
