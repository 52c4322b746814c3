#include <ATen/ops/linspace.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "support/team.h"

namespace gradwire::test {
namespace {

using at::Tensor;
namespace optim = torch::optim;

Tensor leaf(double from) {
  return at::linspace(from, from + 1, 3).requires_grad_();
}

/// The loss is sum(x * v * w), with x on a, v on b and w on c.
class Training : public testing::Test {
 protected:
  Training() {
    b.define("layer", [this](const Tensor& in) { return b.call<Tensor>("c", "layer", in * v); });
    c.define("layer", [this](const Tensor& in) { return in * w; });
    b.define("weight", [this] { return b.make_ref(v); });
    c.define("weight", [this] { return c.make_ref(w); });
  }

  Tensor loss() { return a.call<Tensor>("b", "layer", x).sum(); }

  std::vector<Ref<Tensor>> parameters() {
    return {a.make_ref(x), a.call<Ref<Tensor>>("b", "weight"), a.call<Ref<Tensor>>("c", "weight")};
  }

  template <class Algorithm, class AlgorithmOptions>
  void expect_steps_as_in_one_process(const AlgorithmOptions& options) {
    const std::vector<Tensor> local{leaf(1), leaf(2), leaf(3)};
    Algorithm expected(local, options);
    Optimizer optimizer(a, parameters(), options);
    for (int step = 0; step < 3; ++step) {
      expected.zero_grad();
      (local[0] * local[1] * local[2]).sum().backward();
      expected.step();
      const Context context(a);
      context.backward(loss());
      optimizer.step(context);
    }
    EXPECT_FALSE(x.allclose(leaf(1)));
    EXPECT_TRUE(x.allclose(local[0]) && v.allclose(local[1]) && w.allclose(local[2]));
  }

  const Tensor x = leaf(1);
  const Tensor v = leaf(2);
  const Tensor w = leaf(3);
  Team team{{"a", "b", "c"}};
  Worker& a = team[0];
  Worker& b = team[1];
  Worker& c = team[2];
};

TEST_F(Training, AContextKeepsGradientsOnEveryWorkerAndLeavesGradAlone) {
  const Context context(a);
  context.backward(loss());
  EXPECT_TRUE(context.gradient(x).allclose(v * w));
  EXPECT_TRUE(b.gradient(context.id(), v).allclose(x * w));
  EXPECT_TRUE(c.gradient(context.id(), w).allclose(x * v));
  EXPECT_FALSE(x.grad().defined() || v.grad().defined() || w.grad().defined());
  EXPECT_FALSE(context.gradient(leaf(0)).defined());
}

TEST_F(Training, PlainBackwardAccumulatesIntoGradOnEveryWorker) {
  const Context context(a);
  loss().backward();
  EXPECT_TRUE(x.grad().allclose(v * w) && v.grad().allclose(x * w) && w.grad().allclose(x * v));
}

TEST_F(Training, ARetainedGraphAddsUpWithGivenRootGradients) {
  const Context context(a);
  const auto out = a.call<Tensor>("b", "layer", x);
  context.backward(out, {.retain_graph = true, .grad_tensors = {out.new_full({3}, 2)}});
  context.backward(out.sum());
  EXPECT_TRUE(c.gradient(context.id(), w).allclose(3 * x * v));
}

TEST_F(Training, GradientsFlowBackThroughRemoteAndToHere) {
  const Context context(a);
  context.backward(a.remote<Tensor>("c", "layer", x).to_here().sum());
  EXPECT_TRUE(context.gradient(x).allclose(w));
}

TEST_F(Training, ACallbackRunsInItsCallsContext) {
  const Context context(a);
  const auto twice = a.call_async<Tensor>("c", "layer", x).then([&](const Future<Tensor>& once) {
    return a.call<Tensor>("c", "layer", once.get());
  });
  context.backward(twice.get().sum());
  EXPECT_TRUE(context.gradient(x).allclose(w * w));
}

TEST_F(Training, OutsideAContextATensorArrivesAsALeaf) {
  const auto out = a.call<Tensor>("c", "layer", x);
  EXPECT_TRUE(out.is_leaf() && out.requires_grad());
}

TEST_F(Training, ContextsDoNotNestAndAreReleasedWhereverTheyReached) {
  int64_t id = 0;
  {
    const Context context(a);
    id = context.id();
    loss();
    EXPECT_EQ(team.count(2, "contexts"), 1);
    EXPECT_TRUE(throws<Error>("cannot be nested", [&] { const Context inner(a); }));
  }
  EXPECT_TRUE(eventually([&] { return team.count(2, "contexts") == 0; }));
  EXPECT_TRUE(throws<Error>("Could not find autograd context", [&] { c.gradient(id, w); }));
  EXPECT_NE(Context(a).id(), id);
}

TEST_F(Training, AnErrorInAnotherWorkersBackwardIsThrownAtTheRoot) {
  w.register_hook([](const Tensor&) -> Tensor { throw std::runtime_error("a bad hook"); });
  const Context context(a);
  EXPECT_TRUE(throws<RemoteError>("a bad hook", [&] { context.backward(loss()); }));
}

TEST_F(Training, SgdStepsAsInOneProcess) {
  expect_steps_as_in_one_process<optim::SGD>(optim::SGDOptions(0.01).momentum(0.9).nesterov(true));
}

TEST_F(Training, AdamStepsAsInOneProcess) {
  expect_steps_as_in_one_process<optim::Adam>(optim::AdamOptions(0.1).betas({0.5, 0.6}));
}

TEST_F(Training, AdamWStepsAsInOneProcess) {
  expect_steps_as_in_one_process<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.5));
}

TEST_F(Training, AdagradStepsAsInOneProcess) {
  expect_steps_as_in_one_process<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.5));
}

TEST_F(Training, RmspropStepsAsInOneProcess) {
  expect_steps_as_in_one_process<optim::RMSprop>(optim::RMSpropOptions(0.01).centered(true));
}

TEST_F(Training, AnOptimizerSkipsTheOwnersThatThePassNeverReached) {
  Optimizer optimizer(a, parameters(), optim::SGDOptions(1));
  const Context context(a);
  context.backward(a.call<Tensor>("c", "layer", x).sum());
  optimizer.step(context);
  EXPECT_TRUE(x.allclose(leaf(1) - leaf(3)));
  EXPECT_TRUE(v.equal(leaf(2)));
}

TEST_F(Training, AnOptimizerAppliesAndClearsGradAfterPlainBackward) {
  Optimizer optimizer(a, parameters(), optim::SGDOptions(1));
  const Context context(a);
  loss().backward();
  optimizer.step();
  optimizer.zero_grad();
  EXPECT_TRUE(w.allclose(leaf(3) - leaf(1) * leaf(2)));
  EXPECT_FALSE(x.grad().defined() || v.grad().defined() || w.grad().defined());
}

TEST_F(Training, AnOptimizerRefusesWhatItCannotStep) {
  const optim::SGDOptions sgd(1);
  EXPECT_TRUE(throws<Error>("empty list", [&] { Optimizer(a, {}, sgd); }));
  EXPECT_TRUE(throws<RemoteError>("non-leaf", [&] { Optimizer(a, {a.make_ref(x * 2)}, sgd); }));
  EXPECT_TRUE(
      throws<Error>("SGD, Adam", [&] { Optimizer(a, parameters(), optim::LBFGSOptions()); }));
}

}  // namespace
}  // namespace gradwire::test
