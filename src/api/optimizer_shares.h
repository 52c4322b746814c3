#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/optimizer_values.h"
#include "base/ids.h"
#include "gradwire/worker.h"

namespace gradwire {

/// The caller's side of an Optimizer: which owner has which parameter, and the calls to them.
///
/// Parameters are numbered through all groups, each tensor once. Options are given for all groups.
class OptimizerShares {
 public:
  using Parameters = std::vector<Ref<at::Tensor>>;
  using Options = std::vector<Record>;
  /// By the parameter's number.
  using States = std::map<size_t, Record>;

  OptimizerShares(Worker& worker, std::string algorithm)
      : worker_(&worker), algorithm_(std::move(algorithm)) {}

  /// Returns how many different tensors the group has.
  size_t add_group(const Parameters& parameters, const Record& options);

  /// A context of 0 stands for `.grad`.
  void step(int64_t context, const Options& options) const;
  void zero_grad() const;
  double clip(int64_t context, double max_norm, double norm_type) const;

  States states() const;
  /// Makes new shares, so that nothing changes unless every owner takes its part.
  void load(const States& states, const Options& options);

 private:
  struct Share {
    std::optional<Ref<Value>> optimizer;
    /// By the group's number.
    std::map<size_t, Parameters> groups;
    std::vector<size_t> numbers;
    std::set<uint64_t> identities;
  };
  /// Not by name, which in a dynamic group may pass to a worker that has none of the parameters.
  using Shares = std::map<PeerId, Share>;

  /// Runs `start(owner, share)` for each, in `context`, and returns the results by owner.
  template <class Start>
  std::map<PeerId, Value> ask(const Shares& shares, int64_t context, const Start& start) const;
  template <class... Arguments>
  Future<Value> call(PeerId owner, const char* function, const Arguments&... arguments) const;
  Shares without_ties(const Parameters& parameters) const;

  Worker* worker_;
  std::string algorithm_;
  Shares shares_;
  size_t groups_ = 0;
  size_t parameters_ = 0;
  /// Why the owners may disagree on the groups; empty while they do not.
  std::string damage_;
};

}  // namespace gradwire
