#pragma once

#include <memory>
#include <set>
#include <vector>

#include "optim/call_all.h"

namespace gradwire {

/// A parameter group as the user gives it.
struct ParameterGroup {
  std::vector<std::shared_ptr<Reference>> parameters;
  Record options;
  /// One for each parameter, or none.
  Value::List names = {};
};

/// The indices of one shard's groups and parameters in the whole optimizer.
struct ShardLayout {
  /// The shard, or one of its parameters until it has been created.
  std::shared_ptr<Reference> reference;
  /// Whether it runs an optimizer class of the embedder's language, and not libtorch's.
  bool of_embedder = false;
  /// For each of its groups and parameters, the index in the whole optimizer.
  std::vector<size_t> groups = {};
  std::vector<size_t> parameters = {};
  /// From ShardFactory::identify.
  std::set<int64_t> identities = {};
};

/// The shards of an optimizer. Parameters are numbered through all groups, each tensor once.
struct OptimizerLayout {
  /// One for each owner. An owner is known by its id: in a dynamic group its name may pass to a
  /// worker that has none of the parameters.
  std::vector<ShardLayout> shards = {};
  size_t groups = 0;
  size_t parameters = 0;
};

/// A layout with more groups, and what its shards need for them.
struct Partition {
  /// The shards that are new come last.
  OptimizerLayout layout;
  /// For each shard, its part of each new group of which it has any.
  std::vector<std::vector<ParameterGroup>> added = {};
  /// For each new group, the positions of its parameters without the repeats of tied weights.
  std::vector<std::vector<size_t>> kept = {};
};

/// An Error for an argument whose value is wrong, which is a ValueError in Python.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Asks the owners which references are to the same tensor, and changes nothing anywhere. Shards
/// are of the embedder's language if `prefer_embedder` is set and their owner can run it.
Partition partition_by_owner(const ShardClient& client, OptimizerLayout layout,
                             const std::vector<ParameterGroup>& groups, bool prefer_embedder);

}  // namespace gradwire
