#include "torch_internals/saved_variables.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include <thread>
#include <vector>

#include "support/checks.h"
#include "torch_internals/engine.h"

namespace gradwire::test {
namespace {

class TorchSavedVariables : public testing::Test {
 protected:
  static std::vector<SavedVariable*> saved_by(const at::Tensor& result) {
    std::vector<SavedVariable*> found;
    visit_saved(*result.grad_fn(), [&](SavedVariable& saved) {
      if (data_of(saved).defined()) found.push_back(&saved);
    });
    return found;
  }

  const at::Tensor x = at::ones({2}).requires_grad_();
  const at::Tensor weight = at::arange(2, at::kFloat);
};

TEST_F(TorchSavedVariables, TheGeneratedListHasTheFieldsOfBuiltInNodes) {
  const at::Tensor product = x * weight;
  ASSERT_EQ(saved_by(product).size(), 1);
  EXPECT_TRUE(data_of(*saved_by(product)[0]).is_same(weight));
  EXPECT_TRUE(saved_by(x + weight).empty());
}

TEST_F(TorchSavedVariables, TheGeneratedListHasFieldsThatAreListsOfTensors) {
  EXPECT_EQ(saved_by(x.index({weight.to(at::kLong)})).size(), 1);
}

TEST_F(TorchSavedVariables, AnOperationInPlaceOnAViewSavesInAWrappedNode) {
  const at::Tensor whole = at::cat({x, x});
  whole.narrow(0, 0, 2).mul_(weight);
  EXPECT_EQ(saved_by(whole).size(), 1);
}

TEST_F(TorchSavedVariables, APassFreesThem) {
  const at::Tensor product = x * weight;
  product.sum().backward();
  EXPECT_TRUE(saved_by(product).empty());
}

TEST_F(TorchSavedVariables, ABuiltInNodeHoldsItsMutexWhileItUnpacks) {
  const at::Tensor product = x * weight;
  int visits_meanwhile = 0;
  const auto count = [&](SavedVariable&) { ++visits_meanwhile; };
  replace_saved(*saved_by(product).at(0), [&] {
    std::thread([&] { visit_saved(*product.grad_fn(), count); }).join();
    return weight;
  });
  product.sum().backward();
  EXPECT_TRUE(x.grad().equal(weight));
  EXPECT_EQ(visits_meanwhile, 0);
}

TEST_F(TorchSavedVariables, TheSavedVersionStaysWhenTheTensorChanges) {
  weight.add_(1);
  const at::Tensor product = x * weight;
  const VersionCounter counter(weight);
  weight.add_(1);
  EXPECT_EQ(saved_version_of(*saved_by(product).at(0)) + 1, counter.current());
}

TEST_F(TorchSavedVariables, AnIncrementedVersionMakesASavedTensorStale) {
  const at::Tensor product = x * weight;
  VersionCounter(weight).increment();
  EXPECT_TRUE(throws<std::exception>("modified by an inplace", [&] { product.sum().backward(); }));
}

TEST_F(TorchSavedVariables, AReplacementIsUsedWithNoCheckOfVersions) {
  const at::Tensor product = x * weight;
  const at::Tensor before = weight.clone();
  weight.add_(1);
  SavedVariable& saved = *saved_by(product).at(0);
  replace_saved(saved, [&] { return at::Tensor(before); });
  EXPECT_FALSE(data_of(saved).defined());
  EXPECT_FALSE(is_held_by_hooks(saved));
  product.sum().backward();
  EXPECT_TRUE(x.grad().equal(before));
}

struct DroppingHooks final : torch::autograd::SavedVariableHooks {
  void call_pack_hook(const at::Tensor& /*tensor*/) override {}
  at::Tensor call_unpack_hook() override { return {}; }
};

TEST_F(TorchSavedVariables, HooksTakeTheTensorOutOfTheNode) {
  const at::Tensor product = x * weight;
  SavedVariable& saved = *saved_by(product).at(0);
  EXPECT_FALSE(is_held_by_hooks(saved));
  saved.register_hooks(std::make_unique<DroppingHooks>());
  EXPECT_TRUE(is_held_by_hooks(saved));
  EXPECT_FALSE(data_of(saved).defined());
}

TEST_F(TorchSavedVariables, AViewKeepsItsLayoutOnOtherMemory) {
  const at::Tensor base = at::arange(6, at::kFloat);
  const at::Tensor view = base.view({2, 3}).t().narrow(0, 1, 1);
  EXPECT_EQ(storage_key_of(view.storage()), storage_key_of(base.storage()));
  EXPECT_EQ(byte_range_of(view), std::pair(1 * sizeof(float), 5 * sizeof(float)));
  EXPECT_TRUE(with_storage(view, base.neg().storage()).equal(-view));
  EXPECT_TRUE(has_plain_storage(view));
  EXPECT_FALSE(has_plain_storage(view.to_sparse()));
}

}  // namespace
}  // namespace gradwire::test
