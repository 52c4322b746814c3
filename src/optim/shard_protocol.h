#pragma once

#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "gradwire/value.h"

/// What an optimizer's coordinator and its shards send each other. Options and state have the names
/// that Python's optimizers give them. docs/internals/protocol.md lists the operations.
namespace gradwire {

/// Each operation is served as a function of this name with the operation's appended.
inline constexpr std::string_view kShardFunctionPrefix = "gradwire.optimizer.";

/// A group's options, or a parameter's state. A group that is sent to a shard also has "params",
/// its references, and may have "param_names".
using Record = std::map<std::string, Value>;

/// The index of a group, the name of an option, and its new value.
using OptionChanges = std::vector<std::tuple<size_t, std::string, Value>>;

/// The state of a whole optimizer, or of one shard in the shard's own numbering.
struct OptimizerState {
  /// By the parameter's index.
  std::map<size_t, Value> parameters = {};
  /// The options of each group.
  std::vector<Record> groups = {};
  /// What the optimizer keeps for all parameters together, or nothing.
  Value shared = {};
};

template <>
struct Codec<OptimizerState> {
  using Parts = std::tuple<std::map<size_t, Value>, std::vector<Record>, Value>;

  static Value encode(const OptimizerState& state) {
    return {Value::List{to_value(state.parameters), to_value(state.groups), state.shared}};
  }
  static OptimizerState decode(const Value& value) {
    auto [parameters, groups, shared] = from_value<Parts>(value);
    return {std::move(parameters), std::move(groups), std::move(shared)};
  }
};

/// The parameters of a shard that are pieces of a tensor which several processes hold together,
/// as a DTensor is. Each has its index, a key that the pieces of one tensor have in common, and the
/// rank of this piece among them.
using TensorPieces = std::vector<std::tuple<size_t, std::string, int64_t>>;

}  // namespace gradwire
