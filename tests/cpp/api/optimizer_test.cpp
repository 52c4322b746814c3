#include <ATen/ops/linspace.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <cmath>
#include <sstream>

#include "support/team.h"

namespace gradwire::test {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Parameters = std::vector<Ref<Tensor>>;
namespace optim = torch::optim;

Tensors initial(int64_t length = 3) {
  Tensors leaves;
  for (const double from : {1.0, -3.0, 0.5}) {
    leaves.push_back(at::linspace(from, from + 1, length).requires_grad_());
  }
  return leaves;
}

Tensor loss_of(const Tensors& of) {
  return (of[0] * of[1] * of[2]).square().sum();
}

Tensors fetch(const Parameters& parameters) {
  Tensors values;
  for (const Ref<Tensor>& each : parameters) values.push_back(each.to_here());
  return values;
}

bool equal(const Tensors& some, const Tensors& others) {
  return std::ranges::equal(some, others, [](auto& one, auto& other) { return one.equal(other); });
}

template <class To, class From>
void load_saved(To& to, const From& from) {
  std::stringstream file;
  torch::save(from, file);
  torch::load(to, file);
}

class Optimizers : public testing::Test {
 protected:
  Optimizers() {
    for (size_t rank = 0; rank < 3; ++rank) {
      team[rank].define("leaf", [](const Tensor& value) { return value; });
    }
  }

  Parameters place(const Tensors& values, const std::vector<int>& owners = {1, 2, 0}) {
    Parameters placed;
    for (const Tensor& value : values) {
      placed.push_back(trainer.remote<Tensor>(owners.at(placed.size()), "leaf", value));
    }
    return placed;
  }

  /// The first parameter is a group of its own.
  Optimizer grouped(const Parameters& all, const optim::OptimizerOptions& first,
                    const optim::OptimizerOptions& rest) {
    Optimizer optimizer(trainer, {all[0]}, first);
    EXPECT_EQ(optimizer.add_group({all[1], all[2]}, rest), 1);
    return optimizer;
  }

  void step(Optimizer& optimizer, const Parameters& parameters) {
    const Context context(trainer);
    context.backward(loss_of(fetch(parameters)));
    optimizer.step(context);
  }

  static void step(optim::Optimizer& optimizer, const Tensors& parameters) {
    optimizer.zero_grad();
    loss_of(parameters).backward();
    optimizer.step();
  }

  /// Two steps each: on some owners, in one process, on other owners.
  template <class TorchOptimizer, class Options>
  void expect_to_resume_bit_for_bit(const Options& options) {
    const Tensors expected = initial();
    TorchOptimizer uninterrupted(expected, options);
    for (int i = 0; i < 6; ++i) step(uninterrupted, expected);

    const Parameters first = place(initial());
    Optimizer before(trainer, first, options);
    for (int i = 0; i < 2; ++i) step(before, first);

    const Tensors local = fetch(first);
    TorchOptimizer plain(local, Options(7));
    load_saved(plain, before);
    for (int i = 0; i < 2; ++i) step(plain, local);

    const Parameters last = place(local, {2, 0, 2});
    Optimizer after(trainer, last, Options(7));
    load_saved(after, plain);
    for (int i = 0; i < 2; ++i) step(after, last);
    EXPECT_TRUE(equal(fetch(last), expected)) << typeid(TorchOptimizer).name();
  }

  Team team{{"a", "b", "c"}};
  Worker& trainer = team[0];
};

TEST_F(Optimizers, GroupsHaveTheirOwnOptionsAndFollowAStockScheduler) {
  const auto first = optim::AdamWOptions(0.1).weight_decay(0.5);
  const auto rest = optim::AdamWOptions(0.2).weight_decay(0);
  const Tensors local = initial();
  optim::AdamW plain({local[0]}, first);
  plain.param_groups().emplace_back(Tensors{local[1], local[2]},
                                    std::make_unique<optim::AdamWOptions>(rest));
  optim::StepLR plain_schedule(plain, 1, 0.5);

  const Parameters parameters = place(initial(), {1, 2, 1});
  Optimizer optimizer = grouped(parameters, first, rest);
  optim::StepLR schedule(optimizer.for_scheduler(), 1, 0.5);
  for (int i = 0; i < 4; ++i) {
    step(plain, local);
    plain_schedule.step();
    step(optimizer, parameters);
    schedule.step();
  }
  EXPECT_LT(optimizer.options(1).get_lr(), 0.2);
  EXPECT_TRUE(equal(fetch(parameters), local));

  optimizer.options(1).set_lr(0);
  step(optimizer, parameters);
  EXPECT_FALSE(parameters[0].to_here().equal(local[0]));
  EXPECT_TRUE(parameters[1].to_here().equal(local[1]));
}

TEST_F(Optimizers, ATiedWeightIsSteppedOnceAndBelongsToOneGroup) {
  const Tensors local = initial();
  Optimizer optimizer(trainer, trainer.make_refs(Tensors{local[0], local[0]}),
                      optim::SGDOptions(1));
  EXPECT_TRUE(throws<Error>("more than one parameter group", [&] {
    optimizer.add_group(trainer.make_refs(Tensors{local[1], local[0]}), optim::SGDOptions(1));
  }));
  (local[0] + local[1]).sum().backward();
  optimizer.step();
  EXPECT_TRUE(local[0].equal(initial()[0] - 1) && local[1].equal(initial()[1]));
}

TEST_F(Optimizers, ABadGroupIsRefusedAndLeavesTheOptimizerAsItWas) {
  const Parameters parameters = place(initial());
  Optimizer optimizer(trainer, {parameters[0]}, optim::SGDOptions(1));
  const auto add = [&](const Ref<Tensor>& last, const optim::OptimizerOptions& options) {
    return optimizer.add_group({parameters[1], last}, options);
  };
  const Ref<Tensor> inner = trainer.make_ref(initial()[0] * 2);
  EXPECT_TRUE(throws<Error>("is SGD, but", [&] { add(parameters[2], optim::AdamOptions()); }));
  EXPECT_TRUE(
      throws<Error>("learning rate: -1", [&] { add(parameters[2], optim::SGDOptions(-1)); }));
  EXPECT_TRUE(throws<RemoteError>("non-leaf", [&] { add(inner, optim::SGDOptions(1)); }));
  EXPECT_TRUE(throws<Error>("no parameter group 1", [&] { optimizer.options(1); }));
  EXPECT_TRUE(throws<Error>("max_norm", [&] { optimizer.clip_grad_norm(-1); }));
  EXPECT_EQ(add(parameters[2], optim::SGDOptions(1)), 1);
}

TEST_F(Optimizers, ClippingGoesByTheNormOverAllOwners) {
  for (const auto& [max_norm, type] : {std::pair{1.0, 2.0}, {1.0, HUGE_VAL}, {1e9, 1.0}}) {
    const Tensors local = initial();
    loss_of(local).backward();
    const double norm = torch::nn::utils::clip_grad_norm_(local, max_norm, type);
    optim::SGD(local, 0.01).step();

    for (const bool plain_backward : {false, true}) {
      Parameters parameters = place(initial());
      parameters.push_back(place({initial()[0]})[0]);  // gets no gradient
      Optimizer optimizer(trainer, parameters, optim::SGDOptions(0.01));
      const Context context(trainer);
      const Tensor loss = loss_of(fetch(parameters));
      plain_backward ? loss.backward() : context.backward(loss);
      EXPECT_FLOAT_EQ(plain_backward ? optimizer.clip_grad_norm(max_norm, type)
                                     : optimizer.clip_grad_norm(context, max_norm, type),
                      norm);
      plain_backward ? optimizer.step() : optimizer.step(context);
      for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(parameters[i].to_here().allclose(local[i]));
    }
  }
}

TEST_F(Optimizers, SavedStateMovesBetweenPlacementsAndOneProcessBitForBit) {
  expect_to_resume_bit_for_bit<optim::SGD>(optim::SGDOptions(0.001).momentum(0.9));
  expect_to_resume_bit_for_bit<optim::Adam>(optim::AdamOptions(0.1).amsgrad(true));
  expect_to_resume_bit_for_bit<optim::AdamW>(optim::AdamWOptions(0.1).betas({0.5, 0.6}));
  expect_to_resume_bit_for_bit<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.5));
  expect_to_resume_bit_for_bit<optim::RMSprop>(
      optim::RMSpropOptions(0.01).momentum(0.5).centered(true));
}

TEST_F(Optimizers, AnArchiveThatDoesNotFitIsRefusedAndChangesNothing) {
  const optim::AdamOptions options(0.1);
  const Tensors expected = initial();
  optim::Adam plain(expected, options);
  const Parameters parameters = place(initial());
  Optimizer optimizer(trainer, parameters, options);
  step(plain, expected);
  step(optimizer, parameters);

  Tensors other = initial();
  other[2] = initial(1)[2];  // only its owner refuses
  optim::Adam misshapen(other, optim::AdamOptions(7));
  step(misshapen, other);
  EXPECT_TRUE(throws<RemoteError>("has the shape [1], but its parameter has [3]",
                                  [&] { load_saved(optimizer, misshapen); }));
  EXPECT_TRUE(throws<Error>("different size",
                            [&] { load_saved(optimizer, optim::Adam({other[0]}, options)); }));
  EXPECT_TRUE(throws<Error>("does not fit this Adam",
                            [&] { load_saved(optimizer, optim::SGD(other, 0.1)); }));
  step(plain, expected);
  step(optimizer, parameters);
  EXPECT_TRUE(equal(fetch(parameters), expected));
}

TEST_F(Optimizers, AStepThatFailsOnOneOwnerStopsLaterStepsUntilALoad) {
  const Tensors local = initial();
  const Parameters parameters{trainer.make_ref(local[0]), place({local[1]})[0]};
  Optimizer optimizer(trainer, parameters, optim::AdamOptions(0.1));
  std::stringstream checkpoint;
  torch::save(optimizer, checkpoint);
  local[0].mutable_grad() = local[0].detach().to_sparse();  // which Adam refuses
  EXPECT_TRUE(throws<RemoteError>("sparse", [&] { optimizer.step(); }));
  local[0].mutable_grad() = local[0].detach().clone();
  EXPECT_TRUE(throws<Error>("step of this optimizer failed on 'a'", [&] { optimizer.step(); }));
  EXPECT_TRUE(local[0].equal(initial()[0]));
  torch::load(optimizer, checkpoint);
  optimizer.step();
  EXPECT_TRUE(local[0].allclose(initial()[0] - 0.1));
}

TEST_F(Optimizers, ZeroGradInAContextClearsItsGradients) {
  const Parameters parameters = place(initial());
  Optimizer optimizer(trainer, parameters, optim::SGDOptions(1));
  const Context context(trainer);
  context.backward(loss_of(fetch(parameters)));
  optimizer.zero_grad();
  optimizer.step(context);
  EXPECT_TRUE(equal(fetch(parameters), initial()));
}

TEST(OptimizersInADynamicGroup, AnOwnerThatHasBeenReplacedIsLost) {
  const Folder folder;
  const std::string store = "file://" + folder.file("store");
  Worker trainer("trainer", {.init_method = store, .rank = 0});
  Worker first("server", {.init_method = store, .rank = 1});
  Worker second("server", {.init_method = store, .rank = 2});
  first.define("leaf", [] { return initial()[0]; });
  trainer.join();
  first.join();
  const Parameters parameters{trainer.remote<Tensor>("server", "leaf")};
  Optimizer optimizer(trainer, parameters, optim::SGDOptions(1));
  first.shutdown(kWaitLimit);
  second.join();
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'server'", [&] { optimizer.step(); }));
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'server'", [&] {
    const Optimizer another(trainer, parameters, optim::SGDOptions(1));
  }));
}

}  // namespace
}  // namespace gradwire::test
