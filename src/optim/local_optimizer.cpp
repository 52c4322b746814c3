#include "optim/local_optimizer.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <unordered_set>

#include "base/bytes.h"

namespace gradwire {
namespace {

namespace optim = torch::optim;

struct Algorithm {
  std::string_view name;
  const std::type_info& options_type;
  std::shared_ptr<optim::Optimizer> (*make)(const std::vector<at::Tensor>&,
                                            torch::serialize::InputArchive&);
};

template <class Stepper, class Options>
Algorithm algorithm(std::string_view name) {
  return {name, typeid(Options),
          [](const std::vector<at::Tensor>& parameters,
             torch::serialize::InputArchive& archive) -> std::shared_ptr<optim::Optimizer> {
            Options options(/*lr=*/0);
            options.serialize(archive);
            return std::make_shared<Stepper>(parameters, options);
          }};
}

template <class Matches>
Algorithm find_algorithm(const Matches& matches) {
  const std::array all{algorithm<optim::SGD, optim::SGDOptions>("SGD"),
                       algorithm<optim::Adam, optim::AdamOptions>("Adam"),
                       algorithm<optim::AdamW, optim::AdamWOptions>("AdamW"),
                       algorithm<optim::Adagrad, optim::AdagradOptions>("Adagrad"),
                       algorithm<optim::RMSprop, optim::RMSpropOptions>("RMSprop")};
  const auto found = std::ranges::find_if(all, matches);
  if (found != all.end()) return *found;
  throw Error("the optimizer's options must be those of SGD, Adam, AdamW, Adagrad or RMSprop");
}

}  // namespace

std::string LocalOptimizer::describe(const optim::OptimizerOptions& options) {
  const Algorithm chosen =
      find_algorithm([&](const Algorithm& each) { return each.options_type == typeid(options); });
  torch::serialize::OutputArchive archive;
  options.serialize(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return Writer().put(chosen.name).put(bytes.view()).take();
}

LocalOptimizer::LocalOptimizer(const std::vector<at::Tensor>& parameters,
                               const std::string& description) {
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const at::Tensor& parameter : parameters) {
    if (seen.insert(parameter.unsafeGetTensorImpl()).second) parameters_.push_back(parameter);
  }
  Reader in(description);
  const std::string_view name = in.get_text();
  const std::string_view bytes = in.get_text();
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size());
  optimizer_ = find_algorithm([&](const Algorithm& each) {
                 return each.name == name;
               }).make(parameters_, archive);
}

void LocalOptimizer::step() {
  optimizer_->step();
}

}  // namespace gradwire
