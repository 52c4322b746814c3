#include <ATen/ops/full.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/sgd.h>

#include "support/team.h"

namespace gradwire::test {
namespace {

/// The result of "layer" is in * v * w, with v on b and w on c.
class Recording : public testing::Test {
 protected:
  Recording() {
    b.define("layer",
             [this](const at::Tensor& in) { return b.call<at::Tensor>("c", "layer", in * v); });
    c.define("layer", [this](const at::Tensor& in) { return in * w; });
    c.define("weight", [this] { return c.make_ref(w); });
  }

  at::Tensor recorded_layer(const at::Tensor& in) {
    const RecordingGuard recording(a);
    return a.call<at::Tensor>("b", "layer", in);
  }

  size_t kept() {
    return team.count(0, "contexts") + team.count(1, "contexts") + team.count(2, "contexts");
  }

  const at::Tensor x = at::full({}, 2.0).requires_grad_();
  const at::Tensor v = at::full({}, 3.0).requires_grad_();
  const at::Tensor w = at::full({}, 5.0).requires_grad_();
  Team team{{"a", "b", "c"}};
  Worker& a = team[0];
  Worker& b = team[1];
  Worker& c = team[2];
};

TEST_F(Recording, BackwardAndStepNeedNoContext) {
  Optimizer optimizer(a, {a.call<Ref<at::Tensor>>("c", "weight")}, torch::optim::SGDOptions(0.5));
  recorded_layer(x).backward();
  EXPECT_EQ(x.grad().item<float>(), 15);
  EXPECT_EQ(v.grad().item<float>(), 10);
  optimizer.step();
  EXPECT_EQ(w.item<float>(), 2);
}

TEST_F(Recording, SecondDerivativesCrossWorkers) {
  const at::Tensor slope = torch::autograd::grad({recorded_layer(x * x)}, {x}, {}, true, true)[0];
  EXPECT_EQ(slope.item<float>(), 60);
  EXPECT_EQ(torch::autograd::grad({slope}, {x})[0].item<float>(), 30);
}

TEST_F(Recording, AGraphLivesAsLongAsItsTensor) {
  at::Tensor result = recorded_layer(x);
  EXPECT_EQ(kept(), 4U);
  result.reset();
  EXPECT_TRUE(eventually([&] { return kept() == 0; }));
}

TEST_F(Recording, NothingIsRecordedAfterTheGuardOrWithoutGradients) {
  EXPECT_FALSE(recorded_layer(x).is_leaf());
  EXPECT_TRUE(a.call<at::Tensor>("b", "layer", x).is_leaf());
  const c10::NoGradGuard no_grad;
  EXPECT_TRUE(recorded_layer(x).is_leaf());
}

TEST_F(Recording, GuardsAndContextsNest) {
  const RecordingGuard recording(a);
  {
    const Context context(a);
    context.backward(recorded_layer(x));
    EXPECT_EQ(context.gradient(x).item<float>(), 15);
  }
  a.call<at::Tensor>("b", "layer", x).backward();
  EXPECT_EQ(w.grad().item<float>(), 6);
}

}  // namespace
}  // namespace gradwire::test
