#pragma once

#include <gradwire/gradwire.h>
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include <vector>

/// A word-level LSTM language model, split between a trainer and a parameter server.
namespace split_rnn {

using torch::Tensor;
using Parameters = std::vector<gradwire::Ref<Tensor>>;

/// The parameter server's part: the two tables that grow with the vocabulary.
struct Tables : torch::nn::Module {
  Tables(int64_t vocabulary_size, int64_t width)
      : embedding(register_module("embedding", torch::nn::Embedding(vocabulary_size, width))),
        decoder(register_module("decoder", torch::nn::Linear(width, vocabulary_size))) {}

  /// This must outlive `server`.
  void serve_on(gradwire::Worker& server) {
    server.define("embed", [this](const Tensor& words) { return embedding(words); });
    server.define("decode", [this](const Tensor& outputs) { return decoder(outputs); });
    server.define("parameters", [this, &server] { return server.make_refs(parameters()); });
  }

  torch::nn::Embedding embedding;
  torch::nn::Linear decoder;
};

/// The mean cross-entropy per word, of scores [steps, batch, vocabulary].
inline Tensor word_loss(const Tensor& scores, const Tensor& targets) {
  return torch::nn::functional::cross_entropy(scores.flatten(0, 1), targets.flatten());
}

/// The trainer's part: the LSTM, between two calls to the worker named "server".
struct Model {
  /// Maps words [steps, batch] to scores [steps, batch, vocabulary].
  Tensor forward(const Tensor& words) {
    const auto vectors = trainer.call<Tensor>("server", "embed", words);
    const Tensor outputs = std::get<0>(lstm(vectors));
    return trainer.call<Tensor>("server", "decode", outputs);
  }

  Parameters parameters() {
    auto all = trainer.call<Parameters>("server", "parameters");
    for (const Tensor& local : lstm->parameters()) all.push_back(trainer.make_ref(local));
    return all;
  }

  /// Learns from one batch and returns its loss.
  double train_step(gradwire::Optimizer& optimizer, const Tensor& words, const Tensor& targets) {
    const gradwire::Context context(trainer);
    const Tensor loss = word_loss(forward(words), targets);
    context.backward(loss);   // reaches the parameters of both processes
    optimizer.step(context);  // updates each parameter on its owner
    return loss.item<double>();
  }

  gradwire::Worker& trainer;
  torch::nn::LSTM lstm;
};

}  // namespace split_rnn
