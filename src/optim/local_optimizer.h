#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace torch::optim {
class Optimizer;
class OptimizerOptions;
}  // namespace torch::optim

namespace gradwire {

/// One owner's torch::optim optimizer. This file alone includes torch::optim, which is slow.
class LocalOptimizer {
 public:
  /// The algorithm and its options, as bytes. Throws for an algorithm that is not offered.
  static std::string describe(const torch::optim::OptimizerOptions& options);

  /// A parameter that is listed twice is stepped once.
  LocalOptimizer(const std::vector<at::Tensor>& parameters, const std::string& description);

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  void step();

 private:
  std::vector<at::Tensor> parameters_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace gradwire
