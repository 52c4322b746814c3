// The manual's C++ samples, word for word, each in a setting. The argument says which one to run.
// test_manual_cpp.py checks what they print.

#include <gradwire/gradwire.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <vector>

struct Sample {
  std::string label;
  at::Tensor features;
};

template <>
struct gradwire::Codec<Sample> {
  static Value encode(const Sample& sample) {
    return to_value(std::pair(sample.label, sample.features));
  }
  static Sample decode(const Value& value) {
    auto [label, features] = from_value<std::pair<std::string, at::Tensor>>(value);
    return {label, features};
  }
};

namespace {

using namespace std::chrono_literals;

void run_server() {
  torch::nn::Linear layer(8, 1);
  gradwire::Worker server("server");
  server.define("forward", [&](const torch::Tensor& input) { return layer(input); });
  server.define("parameters", [&] { return server.make_refs(layer->parameters()); });
  server.join();
  server.shutdown();  // serves until every worker has called it

  std::cout << layer->weight.norm().item<double>() << '\n';
}

void run_trainer() {
  gradwire::Worker trainer("trainer");
  trainer.join();
  auto parameters = trainer.call<std::vector<gradwire::Ref<torch::Tensor>>>("server", "parameters");
  gradwire::Optimizer optimizer(trainer, parameters, torch::optim::SGDOptions(0.1));
  for (int step = 0; step < 100; ++step) {
    gradwire::Context context(trainer);
    auto output = trainer.call<torch::Tensor>("server", "forward", torch::randn({4, 8}));
    context.backward(output.square().mean());
    optimizer.step(context);
  }
  trainer.shutdown();
}

void run_mixed_server() {
  torch::nn::Linear layer(8, 1);
  const torch::Tensor before = layer->bias.detach().clone();

  gradwire::Worker server("server");
  server.define("forward", [&](const torch::Tensor& input) { return layer(input); });
  server.define("parameters", [&] { return server.make_refs(layer->parameters()); });
  server.join();
  auto words = server.call<std::vector<int64_t>>("trainer", "tokenize", "some text");
  server.shutdown();

  for (const int64_t word : words) std::cout << word << ' ';
  std::cout << (layer->bias.equal(before) ? "unchanged" : "stepped") << '\n';
}

void run_codec() {
  gradwire::Worker worker("trainer", {.rpc_timeout = 10s, .transport = gradwire::Transport::kTcp});
  worker.define("echo", [](const Sample& sample) { return sample; });
  worker.join();
  const auto echoed = worker.call<Sample>("trainer", "echo", Sample{"cat", torch::ones({3})});
  std::cout << echoed.label << ' ' << echoed.features.sum().item<double>() << '\n';
  worker.shutdown();
}

void run_optimizer() {
  gradwire::Worker trainer("trainer");
  trainer.join();
  torch::nn::Linear layer(8, 1);
  const auto weights = trainer.make_refs<torch::Tensor>({layer->weight});
  const auto biases = trainer.make_refs<torch::Tensor>({layer->bias});
  const std::vector<torch::Tensor> batches(150, torch::ones({4, 8}));
  const auto loss = [&](const torch::Tensor& batch) { return layer(batch).mean(); };
  const auto before = layer->bias.item<double>();

  gradwire::Optimizer optimizer(trainer, weights,
                                torch::optim::AdamWOptions(1e-3).weight_decay(0.1));
  optimizer.add_group(biases, torch::optim::AdamWOptions(1e-3).weight_decay(0));
  torch::optim::StepLR schedule(optimizer.for_scheduler(), /*step_size=*/100);
  for (const auto& batch : batches) {
    gradwire::Context context(trainer);
    context.backward(loss(batch));
    optimizer.clip_grad_norm(context, 1.0);
    optimizer.step(context);
    schedule.step();
  }
  torch::save(optimizer, "optimizer.pt");

  std::cout << before - layer->bias.item<double>() << '\n';
  trainer.shutdown();
}

void run_observing() {
  gradwire::Worker worker("trainer");
  worker.define("forward", [] { return 1; });
  worker.join();
  const auto train_one_step = [&] { worker.call("trainer", "forward"); };

  {
    gradwire::Trace trace(worker, "job.json");  // throws Error if the path cannot be written
    train_one_step();
  }  // writes the file and logs any error

  std::cout << gradwire::status(worker) << '\n';
  worker.shutdown();
}

}  // namespace

int main(int count, char** words) {
  try {
    const std::map<std::string, void (*)()> samples = {
        {"server", run_server}, {"trainer", run_trainer},     {"mixed_server", run_mixed_server},
        {"codec", run_codec},   {"optimizer", run_optimizer}, {"observing", run_observing}};
    torch::manual_seed(0);
    samples.at(count == 2 ? words[1] : "")();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
