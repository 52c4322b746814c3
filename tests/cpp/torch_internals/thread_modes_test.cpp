#include "torch_internals/thread_modes.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>
#include <gtest/gtest.h>

#include <future>

#include "torch_internals/default_hooks.h"

namespace gradwire {
namespace {

template <class Action>
auto on_new_thread(Action action) {
  return std::async(std::launch::async, action).get();
}

TEST(TorchThreadModes, ANewThreadExcludesExactlyTheKeysOfAutocast) {
  for (const c10::DeviceType type : {c10::kCPU, c10::kCUDA, c10::kPrivateUse1}) {
    on_new_thread([type] {
      EXPECT_TRUE(is_autocast_off());
      at::autocast::set_autocast_enabled(type, true);
      EXPECT_FALSE(is_autocast_off());
      at::autocast::set_autocast_enabled(type, false);
      EXPECT_TRUE(is_autocast_off());
    });
  }
}

TEST(TorchThreadModes, TheCacheOfCastsIsOffForAThreadThatSaysSo) {
  on_new_thread([] {
    const at::Tensor weight = at::ones({2, 2}).requires_grad_();
    at::autocast::set_autocast_enabled(c10::kCPU, true);
    EXPECT_EQ(weight.mm(weight)[0][0].item<float>(), 2);
    weight.detach().mul_(2);
    at::autocast::set_autocast_cache_enabled(false);
    EXPECT_EQ(weight.mm(weight)[0][0].item<float>(), 8);
    at::autocast::clear_cache();
  });
}

TEST(TorchThreadModes, NoGradAndInferenceModeDoNotPassForACustomFunctionsForward) {
  const c10::NoGradGuard no_grad;
  EXPECT_FALSE(is_in_custom_function_forward());
  const c10::InferenceMode inference;
  EXPECT_FALSE(is_in_custom_function_forward());
}

TEST(TorchThreadModes, ANodeKeepsTheIdOfTheThreadThatMadeIt) {
  const auto [root, maker] = on_new_thread(
      [] { return std::pair(at::ones({}).requires_grad_().sin(), torch_thread_id()); });
  std::optional<RunningNodeInfo> seen;
  root.register_hook([&](const at::Tensor&) { seen = running_node_info(); });
  for (const bool retain_graph : {true, false}) {
    root.backward({}, retain_graph);
    ASSERT_TRUE(seen.has_value());
    EXPECT_EQ(seen->forward_thread, maker);
    EXPECT_EQ(seen->retains_graph, retain_graph);
  }
  EXPECT_NE(maker, torch_thread_id());
  EXPECT_FALSE(running_node_info().has_value());
}

TEST(TorchThreadModes, AResetGivesTheModesOfANewThread) {
  on_new_thread([] {
    const c10::InferenceMode inference;
    at::autocast::set_autocast_enabled(c10::kCPU, true);
    reset_thread_modes();
    EXPECT_TRUE(is_autocast_off());
    EXPECT_TRUE(at::ones({}).requires_grad_().sin().requires_grad());
    EXPECT_TRUE(exchange_device_threads_enabled(true));
  });
}

TEST(TorchThreadModes, WithoutHooksASavedTensorComesBackUnchanged) {
  EXPECT_FALSE(has_default_saved_hooks());
  EXPECT_TRUE(save_with_default_hooks(at::ones({3}))().equal(at::ones({3})));
}

}  // namespace
}  // namespace gradwire
