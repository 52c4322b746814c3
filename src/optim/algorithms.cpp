#include "optim/algorithms.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <array>
#include <concepts>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire {
namespace {

namespace optim = torch::optim;
using Fields = std::vector<Field>;

template <class T, class... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

Fields fields(optim::SGDOptions& of) {
  return {{"lr", &of.lr()},
          {"momentum", &of.momentum()},
          {"dampening", &of.dampening()},
          {"weight_decay", &of.weight_decay()},
          {"nesterov", &of.nesterov()}};
}

Fields fields(optim::SGDParamState& of) {
  return {{"momentum_buffer", &of.momentum_buffer()}};
}

Fields fields(OneOf<optim::AdamOptions, optim::AdamWOptions> auto& of) {
  return {{"lr", &of.lr()},
          {"betas", &of.betas()},
          {"eps", &of.eps()},
          {"weight_decay", &of.weight_decay()},
          {"amsgrad", &of.amsgrad()}};
}

Fields fields(OneOf<optim::AdamParamState, optim::AdamWParamState> auto& of) {
  return {{"step", &of.step()},
          {"exp_avg", &of.exp_avg()},
          {"exp_avg_sq", &of.exp_avg_sq()},
          {"max_exp_avg_sq", &of.max_exp_avg_sq(), true}};
}

Fields fields(optim::AdagradOptions& of) {
  return {{"lr", &of.lr()},
          {"lr_decay", &of.lr_decay()},
          {"weight_decay", &of.weight_decay()},
          {"initial_accumulator_value", &of.initial_accumulator_value()},
          {"eps", &of.eps()}};
}

Fields fields(optim::AdagradParamState& of) {
  return {{"step", &of.step()}, {"sum", &of.sum()}};
}

Fields fields(optim::RMSpropOptions& of) {
  return {{"lr", &of.lr()},
          {"alpha", &of.alpha()},
          {"eps", &of.eps()},
          {"weight_decay", &of.weight_decay()},
          {"momentum", &of.momentum()},
          {"centered", &of.centered()}};
}

Fields fields(optim::RMSpropParamState& of) {
  return {{"step", &of.step()},
          {"square_avg", &of.square_avg()},
          {"momentum_buffer", &of.momentum_buffer(), true},
          {"grad_avg", &of.grad_avg(), true}};
}

template <class TorchOptimizer, class Options, class State>
Algorithm algorithm(std::string_view name) {
  return {
      name,
      typeid(Options),
      []() -> std::unique_ptr<Algorithm::Options> { return std::make_unique<Options>(/*lr=*/0); },
      []() -> std::unique_ptr<Algorithm::State> { return std::make_unique<State>(); },
      [](Algorithm::Options& options) { return fields(static_cast<Options&>(options)); },
      [](Algorithm::State& state) { return fields(static_cast<State&>(state)); },
      [](std::vector<at::Tensor> parameters,
         const Algorithm::Options& options) -> std::unique_ptr<optim::Optimizer> {
        try {
          return std::make_unique<TorchOptimizer>(std::move(parameters),
                                                  static_cast<const Options&>(options));
        } catch (const c10::Error& error) {
          throw Error(error.what_without_backtrace());
        }
      }};
}

template <class Matches>
const Algorithm* find(const Matches& matches) {
  static const std::array kAll{
      algorithm<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
      algorithm<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
      algorithm<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      algorithm<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad"),
      algorithm<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop")};
  const auto found = std::ranges::find_if(kAll, matches);
  return found != kAll.end() ? &*found : nullptr;
}

constexpr std::string_view kOffered = "SGD, Adam, AdamW, Adagrad or RMSprop";

}  // namespace

const Algorithm& Algorithm::named(std::string_view name) {
  const Algorithm* found = find([&](const Algorithm& each) { return each.name == name; });
  if (found != nullptr) return *found;
  throw Error(concat("the optimizer must be ", kOffered, ", not '", name, "'"));
}

const Algorithm& Algorithm::of(const Options& options) {
  const std::type_info& type = typeid(options);
  const Algorithm* found = find([&](const Algorithm& each) { return each.options_type == type; });
  if (found != nullptr) return *found;
  throw Error(concat("the optimizer's options must be those of ", kOffered));
}

}  // namespace gradwire
