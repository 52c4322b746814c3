#include <ATen/TensorOperators.h>

#include "runtime/runtime.h"
#include "support/accelerator.h"
#include "support/team.h"

namespace gradwire::test {
namespace {

class Devices : public AcceleratorTest {
 protected:
  Options mapped() const {
    Options options;
    options.set_device_map("b", {{first.str(), second.str()}});
    return options;
  }

  Devices() {
    team[1].define("square", [this](const at::Tensor& tensor) {
      EXPECT_EQ(tensor.device(), second);
      return tensor * tensor;
    });
  }

  Team team{{"a", "b"}, mapped()};
};

TEST_F(Devices, CallsReferencesAndGradientsTakeTheMap) {
  const c10::StreamGuard side(new_stream());
  const at::Tensor x = late(values).requires_grad_();
  const Context context(team[0]);
  const at::Tensor square = team[0].remote<at::Tensor>("b", "square", x).to_here();
  EXPECT_EQ(square.device(), first);
  context.backward({square.sum()});
  EXPECT_TRUE(context.gradient(x).cpu().equal(values * 2));
}

TEST_F(Devices, OneWithoutAMapIsRefused) {
  if (first == second) GTEST_SKIP() << "needs two devices";
  EXPECT_THROW(team[0].call<at::Tensor>("b", "square", values.to(second)), Error);
}

TEST_F(Devices, AResultIsKeptForEachStreamThatGetsIt) {
  const c10::Stream reader = new_stream();
  at::Tensor doubled;
  {
    const auto future = team[0].call_async<at::Tensor>("b", "square", late(values));
    future.get();
    const c10::StreamGuard guard(reader);
    hold();
    doubled = future.get() * 2;
  }
  const auto later = team[0].call<at::Tensor>("b", "square", late(values + 1));
  fake_release();
  const c10::StreamGuard guard(reader);
  EXPECT_TRUE(doubled.cpu().equal(values * values * 2));
}

TEST_F(Devices, ACallbackRunsOnTheStreamOfWhoeverAddedIt) {
  const auto future = team[0].call_async<at::Tensor>("b", "square", late(values));
  const c10::StreamGuard side(new_stream());
  const auto sum = future.then(
      [mine = late(values)](const Future<at::Tensor>& done) { return (done.get() + mine).cpu(); });
  EXPECT_TRUE(sum.get().equal(values * values + values));
}

TEST_F(Devices, TheResultOfACallbackComesAfterItsKernels) {
  const auto future = team[0].call_async<at::Tensor>("b", "square", late(values));
  const c10::StreamGuard side(new_stream());
  const auto next = future.then([](const Future<at::Tensor>& done) { return done.get().add_(1); });
  const c10::StreamGuard another(new_stream());
  EXPECT_TRUE(next.get().cpu().equal(values * values + 1));
}

TEST_F(Devices, AStepComesAfterTheWorkOfFunctions) {
  const at::Tensor parameter = late(values);
  const c10::StreamGuard side(new_stream());
  at::Tensor seen;
  std::vector<at::Tensor> parameters{parameter};
  runtime_of(team[0]).step_executor.step(0, parameters, Access::kState,
                                         [&] { seen = parameter.cpu(); });
  EXPECT_TRUE(seen.equal(values));
}

}  // namespace
}  // namespace gradwire::test
