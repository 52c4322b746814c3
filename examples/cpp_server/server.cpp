// A parameter server: it holds a classifier of short texts, and trainers.py trains it from Python.
// It finds the job through MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE.

#include <gradwire/gradwire.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <cstdlib>
#include <iostream>

int main() {
  torch::manual_seed(0);
  torch::nn::Embedding embedding(/*num_embeddings=*/100, /*embedding_dim=*/16);
  torch::nn::Linear classifier(/*in_features=*/16, /*out_features=*/2);

  try {
    gradwire::Worker server("server");
    // Maps words [texts, length] to scores [texts, 2].
    server.define("forward", [&](const torch::Tensor& words) {
      return classifier(embedding(words).mean(1).tanh());
    });
    server.define("parameters", [&] {
      return server.make_refs<torch::Tensor>(
          {embedding->weight, classifier->weight, classifier->bias});
    });
    server.join();
    server.shutdown();  // serves until the trainers have shut down too
  } catch (const gradwire::Error& error) {
    std::cerr << "server: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
