#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <variant>
#include <vector>

namespace gradwire {

/// A member of some options or of a parameter's state, under the name that Python gives it.
struct Field {
  std::string_view name;
  std::variant<double*, bool*, std::tuple<double, double>*, int64_t*, at::Tensor*> place;
  /// A tensor that only some options make use of.
  bool optional = false;
};

/// One of libtorch's optimizers. Only algorithms.cpp includes those, which is slow.
struct Algorithm {
  using Options = torch::optim::OptimizerOptions;
  using State = torch::optim::OptimizerParamState;

  /// These throw for an algorithm that is not offered.
  static const Algorithm& named(std::string_view name);
  static const Algorithm& of(const Options& options);

  std::string_view name;
  const std::type_info& options_type;
  std::unique_ptr<Options> (*make_options)();
  std::unique_ptr<State> (*make_state)();
  std::vector<Field> (*option_fields)(Options&);
  std::vector<Field> (*state_fields)(State&);
  /// With one group. Throws Error for options out of range, and for a tensor that is no leaf.
  std::unique_ptr<torch::optim::Optimizer> (*make)(std::vector<at::Tensor>, const Options&);
};

}  // namespace gradwire
