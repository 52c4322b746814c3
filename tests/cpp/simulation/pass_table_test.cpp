// What a worker keeps of backward passes that never run.
#include <ATen/ops/ones.h>

#include "autograd/backward.h"
#include "autograd/nodes.h"
#include "simulation/sim_fixture.h"
#include "support/checks.h"

namespace gradwire::simulation {
namespace {

class Passes : public testing::Test {
 protected:
  /// From w1, ahead of the start of its pass.
  void receive_early_gradient(GlobalId pass) {
    Writer head = message(MessageType::kGradient);
    head.put(pass).put(make_id(0, 1)).put(uint64_t{0});
    fixture.nodes[0].listener().on_frame(1, {w1.codec.pack(std::move(head), 0, {}, {}).head, {}});
    fixture.settle();
  }
  size_t count() { return w0.counts().at("passes"); }

  SimFixture fixture{3, false, [](Runtime&, const SimFixture::InvocationPtr& invocation) {
                       invocation->reply(invocation->take_arguments());
                     }};
  Runtime& w0 = fixture.start(0);
  Runtime& w1 = fixture.start(1);
  Runtime& w2 = fixture.start(2);
};

TEST_F(Passes, LosingARootBeforeItsFirstStartDropsNoOtherRootsPass) {
  receive_early_gradient(make_id(1, 1));
  receive_early_gradient(make_id(2, 1));
  ASSERT_EQ(count(), 2);
  w2.stop();
  fixture.settle();
  EXPECT_EQ(count(), 1);
}

TEST_F(Passes, OneThatItsRootSkipsIsDropped) {
  receive_early_gradient(make_id(1, 1));
  ASSERT_EQ(count(), 1);
  Writer start = message(MessageType::kStartPass);
  PassOptions{.context = make_id(1, 1)}.write(start.put(make_id(1, 2)));
  write_frontier({}, start);
  w1.peers.send(0, start);
  fixture.settle();
  EXPECT_EQ(count(), 0);
}

TEST_F(Passes, OneThatNamesNoMemberFailsAndLeavesNothing) {
  const GlobalId context = w0.contexts.enter();
  const auto call =
      w0.client.start(1, {.function = "f"}, {.tensors = {at::ones({}).requires_grad_()}}, {});
  fixture.settle();
  const at::Tensor result = w0.codec.open(std::move(call->value())).tensors.at(0);
  const auto& recv = dynamic_cast<const Recv&>(*result.grad_fn());
  const_cast<GlobalId&>(recv.remote_edge.send.id) = make_id(7, 1);  // as a bad reply would have it
  EXPECT_THROW(w0.backward().run(context, {result}, {}, false, false), Error);
  EXPECT_EQ(count(), 0);
  w0.contexts.leave(context);
}

}  // namespace
}  // namespace gradwire::simulation
