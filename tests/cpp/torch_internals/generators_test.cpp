#include "torch_internals/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/record_function.h>
#include <gtest/gtest.h>

#include <functional>

namespace gradwire {
namespace {

at::Generator seeded_default_generator() {
  at::Generator generator = at::globalContext().defaultGenerator(c10::kCPU);
  generator.set_current_seed(7);
  return generator;
}

/// How many of the operators in `action` are said to draw from a default generator.
int count_random_operators(const std::function<void()>& action) {
  static int count = 0;
  count = 0;
  const auto on_start = [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
    if (default_generator_of(op)) ++count;
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_start).needsInputs(true));
  action();
  at::removeCallback(handle);
  return count;
}

TEST(TorchGenerators, TheCounterChangesNoRandomNumber) {
  // The twister makes 624 words at a time.
  for (const int64_t drawn : {0, 1, 623, 624, 625}) {
    const auto numbers = [drawn](uint32_t step) {
      seeded_default_generator();
      at::rand({drawn});
      advance_generator_counter(step);
      return at::rand({2000});
    };
    EXPECT_TRUE(numbers(0).equal(numbers(UINT32_MAX))) << drawn;
  }
}

TEST(TorchGenerators, RestoringTheStateRestoresTheCounter) {
  at::Generator generator = seeded_default_generator();
  const at::Tensor state = generator.get_state();
  const uint64_t first = advance_generator_counter(1);
  EXPECT_NE(advance_generator_counter(1), first);
  generator.set_state(state);
  EXPECT_EQ(advance_generator_counter(1), first);
}

TEST(TorchGenerators, OnlyADrawMovesThePositionAndEndsAFreshSeed) {
  const at::Generator generator = seeded_default_generator();
  const uint64_t start = position_of(generator);
  advance_generator_counter(1);
  EXPECT_EQ(position_of(generator), start);
  EXPECT_TRUE(is_freshly_seeded(generator));
  at::rand({624});
  EXPECT_NE(position_of(generator), start);
  EXPECT_FALSE(is_freshly_seeded(generator));
}

TEST(TorchGenerators, TheOperatorsThatDrawAreTagged) {
  const at::Tensor x = at::ones({4});
  EXPECT_EQ(count_random_operators([] { at::rand({4}); }), 1);
  EXPECT_EQ(count_random_operators([&] { at::dropout(x, 0.5, /*train=*/true); }), 1);
  EXPECT_EQ(count_random_operators([&] { at::dropout(x, 0.5, /*train=*/false).sin(); }), 0);
  EXPECT_EQ(count_random_operators([] { at::rand({4}, at::detail::createCPUGenerator()); }), 0);
}

}  // namespace
}  // namespace gradwire
