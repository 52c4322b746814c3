#include <ATen/ops/ones.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <future>
#include <sstream>

#include "autograd/weight_stash.h"
#include "support/team.h"

namespace gradwire::test {
namespace {

/// Four trainers on the two weights of worker 0, which is one of them. Every update treats all the
/// elements of a weight alike, so unequal elements show a read that overlapped a write.
class SharedParameters : public testing::Test {
 protected:
  using Weights = std::vector<Ref<at::Tensor>>;

  static constexpr size_t kTrainers = 4;
  static constexpr int64_t kLength = 1 << 15;

  SharedParameters() {
    team[0].define("weight", [this](size_t index) { return weights.at(index); });
    team[0].define("forward", [this](const at::Tensor& x) { return x * weights[0] * weights[1]; });
  }

  Weights weights_for(Worker& trainer) {
    return {trainer.remote<at::Tensor>(0, "weight", 0), trainer.remote<at::Tensor>(0, "weight", 1)};
  }

  static Optimizer optimizer_for(Worker& trainer, const Weights& references) {
    return {trainer, references, torch::optim::SGDOptions(1e-3).momentum(0.5)};
  }

  static bool is_uniform(const at::Tensor& tensor) {
    return tensor.eq(tensor[0]).all().item<bool>();
  }

  /// One iteration. At an input of ones, the output and the input's gradient are both the product
  /// of the weights, so they are equal only if the two passes used the same weights.
  static void iterate(Worker& trainer, Optimizer& optimizer, bool into_context,
                      const std::function<void()>& between_passes = {}) {
    const at::Tensor x = at::ones({kLength}).requires_grad_();
    optimizer.zero_grad();
    const Context context(trainer);
    const auto output = trainer.call<at::Tensor>(0, "forward", x);
    if (between_passes) between_passes();
    if (into_context) {
      context.backward(output.sum());
      optimizer.clip_grad_norm(context, 100);
      optimizer.step(context);
    } else {
      output.sum().backward();
      optimizer.clip_grad_norm(100);
      optimizer.step();
    }
    EXPECT_TRUE(is_uniform(output.detach()));
    EXPECT_TRUE(output.equal(into_context ? context.gradient(x) : x.grad()));
  }

  void train(size_t rank) {
    Worker& trainer = team[rank];
    const Weights references = weights_for(trainer);
    Optimizer optimizer = optimizer_for(trainer, references);
    for (size_t i = 0; i < 60; ++i) {
      iterate(trainer, optimizer, /*into_context=*/(i + rank) % 2 == 0);
      if (rank != 0) {
        EXPECT_TRUE(is_uniform(references[i % 2].to_here().detach()));
      }
      if (i % 5 != rank) continue;
      std::stringstream file;
      torch::save(optimizer, file);
      torch::load(optimizer, file);
    }
  }

  const std::vector<at::Tensor> weights{at::ones({kLength}).requires_grad_(),
                                        at::ones({kLength}).mul(2).requires_grad_()};
  Team team{{"owner", "a", "b", "c"}};
};

TEST_F(SharedParameters, TrainersMixPassesStepsClippingClearingAndStateDicts) {
  std::vector<std::future<void>> trainers;
  trainers.reserve(kTrainers);
  for (size_t rank = 0; rank < kTrainers; ++rank) {
    trainers.push_back(std::async(std::launch::async, [this, rank] { train(rank); }));
  }
  for (std::future<void>& trainer : trainers) trainer.get();
  for (const at::Tensor& weight : weights) EXPECT_TRUE(is_uniform(weight.detach()));
  EXPECT_LT(weights[0][0].item<float>(), 1);
  EXPECT_TRUE(eventually([] { return WeightUpdate::copies() == 0; }));
}

TEST_F(SharedParameters, APassUsesTheWeightsFromBeforeAnotherTrainersStep) {
  Optimizer other = optimizer_for(team[3], weights_for(team[3]));
  const auto step_of_another = [&] {
    std::async(std::launch::async, [&] { iterate(team[3], other, /*into_context=*/true); }).get();
    EXPECT_GT(WeightUpdate::copies(), 0);
  };
  for (const size_t rank : {0, 1}) {
    Optimizer optimizer = optimizer_for(team[rank], weights_for(team[rank]));
    for (const bool into_context : {false, true}) {
      iterate(team[rank], optimizer, into_context, step_of_another);
    }
  }
}

}  // namespace
}  // namespace gradwire::test
