// Trains the split language model in two processes on this machine: split_rnn TEXT_FILE [STEPS]

#include <ATen/Parallel.h>
#include <sys/wait.h>
#include <torch/optim/adam.h>
#include <unistd.h>

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <span>

#include "model.h"
#include "text.h"

namespace split_rnn {
namespace {

constexpr int64_t kWidth = 128;
constexpr int64_t kLength = 24;
constexpr int64_t kBatch = 16;
constexpr int kUsualSteps = 500;

/// Passages [kLength + 1, n]: all rows but the last are the words, all but the first the targets.
Tensor passages(const Tensor& words, const Tensor& starts) {
  return words.take(torch::arange(kLength + 1).unsqueeze(1) + starts);
}

double perplexity(Model& model, const Tensor& words) {
  const torch::NoGradGuard no_grad;
  const Tensor starts = torch::arange(0, words.size(0) - kLength, kLength);
  double total = 0;
  for (const Tensor& batch : passages(words, starts).split(kBatch, 1)) {
    const Tensor loss = word_loss(model.forward(batch.slice(0, 0, -1)), batch.slice(0, 1));
    total += (loss * batch.size(1)).item<double>();
  }
  return std::exp(total / static_cast<double>(starts.size(0)));
}

void run_server(const std::string& meeting_point, const Text& text) {
  Tables tables(text.vocabulary_size, kWidth);
  gradwire::Worker server("server", {.init_method = meeting_point, .rank = 1, .world_size = 2});
  tables.serve_on(server);
  server.join();
  server.shutdown();  // serves until the trainer has shut down too
}

void run_trainer(const std::string& meeting_point, const Text& text, int steps) {
  gradwire::Worker trainer("trainer", {.init_method = meeting_point, .rank = 0, .world_size = 2});
  trainer.join();
  Model model{trainer, torch::nn::LSTM(kWidth, kWidth)};
  gradwire::Optimizer optimizer(trainer, model.parameters(), torch::optim::AdamOptions(5e-3));

  const Tensor words = torch::tensor(text.words);
  const int64_t cut = words.size(0) * 9 / 10;
  const Tensor held_out = words.slice(0, cut);
  std::cout << "held-out perplexity before: " << perplexity(model, held_out) << '\n' << std::flush;
  for (int step = 1; step <= steps; ++step) {
    const Tensor batch = passages(words, torch::randint(cut - kLength, {kBatch}, torch::kLong));
    const double loss = model.train_step(optimizer, batch.slice(0, 0, -1), batch.slice(0, 1));
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << loss << '\n' << std::flush;
  }
  std::cout << "held-out perplexity after: " << perplexity(model, held_out) << '\n';
  trainer.shutdown();
}

int parse_steps(std::string_view text) {
  int steps = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), steps);
  if (error == std::errc() && end == text.end() && steps > 0) return steps;
  throw std::runtime_error("STEPS must be a positive number, not '" + std::string(text) + "'");
}

/// Where the two processes find each other.
struct TemporaryFolder {
  TemporaryFolder() {
    if (mkdtemp(path.data()) == nullptr) throw std::runtime_error("cannot create " + path);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path = std::filesystem::temp_directory_path() / "split-rnn-XXXXXX";
};

bool run(std::span<char*> arguments) {
  if (arguments.size() != 2 && arguments.size() != 3) {
    throw std::runtime_error("usage: split_rnn TEXT_FILE [STEPS]");
  }
  const int steps = arguments.size() == 3 ? parse_steps(arguments[2]) : kUsualSteps;
  const Text text = read_text(arguments[1], 10 * (kLength + 1));
  const TemporaryFolder folder;
  const std::string meeting_point = "file://" + folder.path + "/store";
  setenv("GRADWIRE_INTERFACE", "lo", 1);  // NOLINT(concurrency-mt-unsafe): no thread runs yet

  const pid_t server = fork();
  if (server < 0) throw std::runtime_error("cannot start the server's process");
  at::set_num_threads(1);
  at::manual_seed(server == 0 ? 1 : 0);
  if (server == 0) {
    run_server(meeting_point, text);
    return true;
  }
  run_trainer(meeting_point, text, steps);
  int status = 0;
  return waitpid(server, &status, 0) == server && status == 0;
}

}  // namespace
}  // namespace split_rnn

int main(int count, char** arguments) {
  try {
    return split_rnn::run({arguments, arguments + count}) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "split_rnn: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
