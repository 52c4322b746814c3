#include "torch_internals/leaves.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <thread>

#include "support/checks.h"
#include "torch_internals/engine.h"

namespace gradwire::test {
namespace {

class TorchLeaves : public testing::Test {
 protected:
  const at::Tensor leaf = at::ones({2}).requires_grad_();
};

/// Whether some thread holds `mutex`, which may be the calling one.
bool is_mutex_held(std::mutex& mutex) {
  bool held = false;
  std::thread([&] { held = !std::unique_lock(mutex, std::try_to_lock); }).join();
  return held;
}

TEST_F(TorchLeaves, AllGraphsUseOneAccumulatorWhileAnyoneHoldsIt) {
  EXPECT_FALSE(existing_accumulator(leaf));
  {
    const NodePtr accumulator = accumulator_of(leaf);
    EXPECT_EQ(leaf.sin().grad_fn()->next_edge(0).function, accumulator);
    EXPECT_EQ(existing_accumulator(leaf), accumulator);
    EXPECT_TRUE(leaf_of(*accumulator)->is_same(leaf));
  }
  EXPECT_FALSE(existing_accumulator(leaf));
  EXPECT_FALSE(accumulator_of(leaf.sin()));
  EXPECT_FALSE(accumulator_of(leaf.detach()));
}

TEST_F(TorchLeaves, AnAccumulatorHasOneReferenceForEachEdgeAndHoldsOneOnItsLeaf) {
  const NodePtr accumulator = accumulator_of(leaf);
  EXPECT_EQ(leaf.use_count(), 2);
  const at::Tensor sum = leaf + leaf;
  EXPECT_EQ(accumulator.use_count(), 3);
}

TEST_F(TorchLeaves, AnAccumulatorHoldsItsMutexWhileItAddsToGrad) {
  const NodePtr accumulator = accumulator_of(leaf);
  leaf.mutable_grad() = at::ones({2});
  static std::mutex* mutex = nullptr;
  static bool held_while_adding = false;
  mutex = &mutex_of(*accumulator);
  held_while_adding = false;
  const auto note = [](const at::RecordFunction& record) -> std::unique_ptr<at::ObserverContext> {
    if (std::string_view(record.name()) == "aten::add_") held_while_adding = is_mutex_held(*mutex);
    return nullptr;
  };
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(note));
  leaf.sum().backward();
  at::removeCallback(handle);
  EXPECT_TRUE(held_while_adding);
}

TEST_F(TorchLeaves, AccumulationTakesOverOnlyAGradientWithNoOtherHandle) {
  const c10::NoGradGuard no_grad;
  const at::Tensor gradient = at::ones({2});
  at::Tensor taken;
  accumulate_gradient(leaf, taken, gradient);
  EXPECT_TRUE(taken.is_alias_of(gradient));

  const std::vector<at::Tensor> handles(2, at::ones({2}));
  at::Tensor total;
  accumulate_gradient(leaf, total, handles[0]);
  accumulate_gradient(leaf, total, handles[0]);
  EXPECT_TRUE(total.equal(2 * at::ones({2})));
  EXPECT_TRUE(handles[1].equal(at::ones({2})));
}

struct DoublingHook final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& gradients) override { return {2 * gradients[0]}; }
};

TEST_F(TorchLeaves, AGradientHookRunsWhenTheGradientIsCaptured) {
  add_gradient_hook(leaf, std::make_unique<DoublingHook>());
  EXPECT_EQ(accumulator_of(leaf)->tensor_pre_hooks().size(), 1);
  EXPECT_TRUE(torch::autograd::grad({leaf.sum()}, {leaf}).at(0).equal(2 * at::ones({2})));
}

struct ClearingHook final : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& tensor) override { tensor.mutable_grad().reset(); }
};

TEST_F(TorchLeaves, APostAccumulateHookBelongsToTheLeaf) {
  EXPECT_FALSE(has_post_accumulate_hook(leaf));
  torch::autograd::impl::set_post_acc_grad_hooks(leaf, std::make_unique<ClearingHook>());
  EXPECT_TRUE(has_post_accumulate_hook(leaf));
  leaf.mutable_grad() = at::ones({2});
  run_post_accumulate_hook(leaf);
  EXPECT_FALSE(leaf.grad().defined());
}

TEST_F(TorchLeaves, TheHookOfDdpIsKnownByItsTypesName) {
  const NodePtr accumulator = accumulator_of(leaf);
  EXPECT_FALSE(has_ddp_hook(*accumulator));
  accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [](const variable_list& outputs, const variable_list&) { return outputs; }));
  EXPECT_TRUE(has_ddp_hook(*accumulator));
}

TEST_F(TorchLeaves, ADualTensorHasItsTangentAtLevelZero) {
  const uint64_t level = torch::autograd::forward_ad::enter_dual_level();
  EXPECT_TRUE(
      has_tangent(at::_make_dual(at::ones({2}), at::ones({2}), static_cast<int64_t>(level))));
  EXPECT_FALSE(has_tangent(leaf));
  torch::autograd::forward_ad::exit_dual_level(level);
}

TEST_F(TorchLeaves, ABatchedGradientIsKnownByItsDispatchKey) {
  EXPECT_TRUE(is_batched_gradient(at::addBatchDim(at::ones({2, 2}), /*level=*/1, /*dim=*/0)));
  EXPECT_FALSE(is_batched_gradient(leaf));
}

TEST_F(TorchLeaves, AWeakTensorDoesNotKeepItsTensor) {
  EXPECT_TRUE(WeakTensor(leaf).lock().is_same(leaf));
  const WeakTensor expired(at::ones({2}));
  EXPECT_FALSE(expired.lock().defined());
}

}  // namespace
}  // namespace gradwire::test
