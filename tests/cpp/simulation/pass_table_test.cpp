// What a worker keeps of backward passes that never run.
#include <ATen/ops/ones.h>

#include "autograd/backward.h"
#include "autograd/nodes.h"
#include "simulation/stage.h"
#include "support/checks.h"

namespace gradwire::simulation {
namespace {

class Passes : public testing::Test {
 protected:
  /// From w1, ahead of the start of its pass.
  void receive_early_gradient(GlobalId pass) {
    Writer head = message(MessageType::kGradient);
    head.put(pass).put(make_id(0, 1)).put(uint64_t{0});
    stage.nodes[0].listener().on_frame(1, {w1.courier.pack(std::move(head), 0, {}, {}).head, {}});
    stage.settle();
  }
  size_t count() { return w0.counts().at("passes"); }

  Stage stage{3, false, [](Runtime&, const Stage::Serving& invocation) {
                invocation->reply(invocation->take_arguments());
              }};
  Runtime& w0 = stage.start(0);
  Runtime& w1 = stage.start(1);
  Runtime& w2 = stage.start(2);
};

TEST_F(Passes, LosingARootBeforeItsFirstStartDropsNoOtherRootsPass) {
  receive_early_gradient(make_id(1, 1));
  receive_early_gradient(make_id(2, 1));
  ASSERT_EQ(count(), 2);
  w2.stop();
  stage.settle();
  EXPECT_EQ(count(), 1);
}

TEST_F(Passes, OneThatItsRootSkipsIsDropped) {
  receive_early_gradient(make_id(1, 1));
  ASSERT_EQ(count(), 1);
  Writer start = message(MessageType::kStartPass);
  Plan{.context = make_id(1, 1)}.write(start.put(make_id(1, 2)));
  write_frontier({}, start);
  w1.peers.send(0, start);
  stage.settle();
  EXPECT_EQ(count(), 0);
}

TEST_F(Passes, OneThatNamesNoMemberFailsAndLeavesNothing) {
  const GlobalId context = w0.contexts.enter();
  const auto call =
      w0.calls.start(1, {.function = "f"}, {.tensors = {at::ones({}).requires_grad_()}}, {});
  stage.settle();
  const at::Tensor result = w0.courier.open(std::move(call->value())).tensors.at(0);
  const auto& recv = dynamic_cast<const Recv&>(*result.grad_fn());
  const_cast<GlobalId&>(recv.crossing.send.id) = make_id(7, 1);  // as a bad reply would have it
  EXPECT_THROW(w0.backward().run(context, {result}, {}, false, false), Error);
  EXPECT_EQ(count(), 0);
  w0.contexts.leave(context);
}

}  // namespace
}  // namespace gradwire::simulation
