// The limits at their real values. These take gigabytes, so the sanitizers leave them out.
#include "base/limits.h"

#include <ATen/ops/ones.h>

#include "simulation/sim_fixture.h"
#include "support/team.h"

namespace gradwire::simulation {
namespace {

using test::throws;

class StatedLimits : public testing::Test {
 protected:
  StatedLimits() { fixture.start(1); }

  std::shared_ptr<Call> call(const Payload& arguments = {}, std::string function = "f") {
    return caller.client.start(1, {.function = std::move(function)}, arguments, std::nullopt);
  }

  SimFixture fixture{2, false, [](Runtime&, const SimFixture::InvocationPtr& invocation) {
                       invocation->reply({});
                     }};
  Runtime& caller = fixture.start(0);
};

TEST_F(StatedLimits, ACallPastTheMillionthInFlightIsRefusedUntilOneEnds) {
  for (size_t count = 1; count < limits::kCallsInFlight; ++count) call();
  const auto last = call();
  EXPECT_TRUE(throws<Error>("1000000 calls in flight, which is the limit", [&] { call(); }));
  ASSERT_TRUE(caller.client.cancel_if_unsent(*last));
  call();
  EXPECT_EQ(caller.client.in_flight(), limits::kCallsInFlight);
}

TEST_F(StatedLimits, ACallPastTheBytesHeldBackIsRefusedUntilThereIsRoom) {
  const Payload large{.bytes = std::string(128 * limits::kMiB, 'x')};
  std::shared_ptr<Call> last = call(large);  // uses up the window
  for (size_t held = 0; held < limits::kHeldBackBytes; held += large.bytes.size()) {
    last = call(large);
  }
  EXPECT_TRUE(throws<Error>("'w1' is not keeping up: 2048 MiB", [&] { call(large); }));
  EXPECT_EQ(caller.client.in_flight(), 17);
  ASSERT_TRUE(caller.client.cancel_if_unsent(*last));
  call(large);
  EXPECT_EQ(caller.client.held_back(), 16);
}

TEST_F(StatedLimits, AHeadPastTheLimitIsRefusedAndTheLinkLivesOn) {
  EXPECT_TRUE(throws<Error>("the limit is 256 MiB",
                            [&] { call({}, std::string(limits::kHeadBytes, 'f')); }));
  EXPECT_EQ(caller.client.in_flight(), 0);
  const auto next = call();
  fixture.settle();
  EXPECT_TRUE(next->done().is_set() && !next->failure());
}

TEST_F(StatedLimits, AnErrorOfABackwardPassIsCutToFitAHeadAndTheLinkLivesOn) {
  test::Team team;
  team[1].define("doomed", [](const at::Tensor& input) {
    const at::Tensor output = input.mul(2);
    output.register_hook([](const at::Tensor&) -> at::Tensor {
      throw std::runtime_error(std::string(limits::kHeadBytes, 'x'));
    });
    return output;
  });
  const Context context(team[0]);
  const auto forward = [&] {
    return team[0].call<at::Tensor>("b", "doomed", at::ones({}).requires_grad_());
  };
  EXPECT_THROW(context.backward(forward()), RemoteError);
  EXPECT_EQ(forward().item<float>(), 2);
}

}  // namespace
}  // namespace gradwire::simulation
