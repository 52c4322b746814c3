#include <torch/optim/adam.h>

#include "split_rnn/model.h"
#include "support/team.h"

namespace gradwire::test {
namespace {

using split_rnn::Tables;
using torch::Tensor;

constexpr int64_t kVocabulary = 50;
constexpr int64_t kWidth = 16;

/// Every one starts with the same weights.
struct Layers {
  static Layers make() {
    at::manual_seed(0);
    return {Tables(kVocabulary, kWidth), torch::nn::LSTM(kWidth, kWidth)};
  }

  std::vector<Tensor> parameters() const {
    std::vector<Tensor> all = tables.parameters();
    for (const Tensor& each : lstm->parameters()) all.push_back(each);
    return all;
  }

  Tensor forward(const Tensor& words) {
    return tables.decoder(std::get<0>(lstm(tables.embedding(words))));
  }

  Tables tables;
  torch::nn::LSTM lstm;
};

void expect_training_as_in_one_process(const Options& options, const std::string& link_kind) {
  Layers whole = Layers::make();
  Layers split = Layers::make();
  Team team({"trainer", "server"}, options);
  split.tables.serve_on(team[1]);
  split_rnn::Model model{team[0], split.lstm};
  const torch::optim::AdamOptions adam(0.02);
  Optimizer optimizer(team[0], model.parameters(), adam);
  torch::optim::Adam local_optimizer(whole.parameters(), adam);

  std::vector<double> losses;
  for (int step = 0; step < 50; ++step) {
    const Tensor starts = torch::randint(kVocabulary, {4}, torch::kLong);
    const Tensor words = (torch::arange(8).unsqueeze(1) + starts) % kVocabulary;
    const Tensor targets = (words + 1) % kVocabulary;
    local_optimizer.zero_grad();
    const Tensor expected = split_rnn::word_loss(whole.forward(words), targets);
    expected.backward();
    local_optimizer.step();
    losses.push_back(model.train_step(optimizer, words, targets));
    ASSERT_NEAR(losses.back(), expected.item<double>(), 1e-5) << "at step " << step;
  }

  EXPECT_LT(losses.back(), losses.front() / 2);
  for (size_t i = 0; i < whole.parameters().size(); ++i) {
    EXPECT_TRUE(split.parameters()[i].allclose(whole.parameters()[i], 1e-5, 1e-6)) << i;
  }
  EXPECT_EQ(team.link_kind(0, 1), link_kind);
}

TEST(SplitRnn, TrainsAsInOneProcessOverSharedMemory) {
  expect_training_as_in_one_process({}, "shm");
}

TEST(SplitRnn, TrainsAsInOneProcessOverTcp) {
  expect_training_as_in_one_process({.transport = Transport::kTcp, .encrypt = false}, "tcp");
}

TEST(SplitRnn, TrainsAsInOneProcessOverTls) {
  expect_training_as_in_one_process({.transport = Transport::kTcp}, "tls");
}

}  // namespace
}  // namespace gradwire::test
