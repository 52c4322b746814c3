#include "torch_internals/dispatcher.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "support/checks.h"
#include "torch_internals/dense_tensors.h"
#include "torch_internals/generators.h"
#include "torch_internals/operator_hook.h"

namespace gradwire::test {
namespace {

TEST(TorchDispatcher, ViewsNeverTouchTheDataAndOtherKernelsThrowWithoutIt) {
  const at::Tensor tensor = at::ones({2, 6});
  forbid_data_access(*storage_impl_of(tensor), "it is elsewhere");
  const KernelsOnlyGuard kernels_only;
  const at::Tensor view =
      tensor.t().unsqueeze(0).expand({3, 6, 2}).select(0, 1).unfold(0, 2, 2).split(1)[1];
  EXPECT_EQ(storage_impl_of(view), storage_impl_of(tensor.view(at::kInt)));
  EXPECT_TRUE(throws<c10::Error>("it is elsewhere", [&] { view.sum(); }));
}

TEST(TorchDispatcher, ATensorOverAStorageIsAnOrdinaryOne) {
  const at::Tensor values = at::arange(6.0);
  EXPECT_TRUE(tensor_over(values.storage(), at::kFloat, {2}, {3}, 1).equal(at::tensor({1.F, 4.F})));
  EXPECT_EQ(storage_bytes_for({2}, {3}, at::kFloat, 1), 5 * sizeof(float));
}

TEST(TorchDispatcher, AWrappedNumberCountsLessInPromotion) {
  EXPECT_EQ((at::ones({}) * wrap_number(2.0)).scalar_type(), at::kFloat);
  EXPECT_EQ((at::ones({}) * at::ones({}, at::kDouble)).scalar_type(), at::kDouble);
}

TEST(TorchDispatcher, EveryDrawOnTheCpuPassesThroughAnOperatorWithAGenerator) {
  struct OwnGenerator final : OperatorHook {
    void before_stateful_operator(const c10::FunctionSchema& schema,
                                  std::vector<c10::IValue>& stack) override {
      const int place = schema.argumentIndexWithName("generator").value_or(0);
      stack[stack.size() - schema.arguments().size() + place] = generator;
    }
    at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(1);
  } hook;
  const at::Tensor half = at::full({64}, 0.5);
  const uint64_t before = position_of(at::detail::getDefaultCPUGenerator());
  for (const auto& draw : std::vector<std::function<void()>>{
           [] { at::rand({2}); }, [] { at::randn({2}); }, [] { at::randint(9, {2}); },
           [] { at::randperm(9); }, [] { at::normal(0, 1, {2}); }, [&] { at::rand_like(half); },
           [&] { at::dropout(half, 0.5, true); }, [&] { at::native_dropout(half, 0.5, true); },
           [&] { at::multinomial(half, 1); }, [&] { at::bernoulli(half); },
           [&] { at::poisson(half); }, [&] { at::rrelu(-half, 0.1, 0.3, true); }}) {
    const uint64_t own = position_of(hook.generator);
    draw();
    EXPECT_NE(position_of(hook.generator), own);
  }
  EXPECT_EQ(position_of(at::detail::getDefaultCPUGenerator()), before);
}

}  // namespace
}  // namespace gradwire::test
