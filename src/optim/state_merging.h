#pragma once

#include <string>
#include <vector>

#include "optim/partition.h"

/// An optimizer's state between the numbering of the whole and that of its shards.
namespace gradwire {

/// Takes one state and one owner's name for each shard. Throws if shards differ in something that
/// the whole has once, except for the options in `pending`, which replace theirs.
OptimizerState merge_states(const OptimizerLayout& layout, std::vector<OptimizerState> parts,
                            const std::vector<std::string>& owners, const OptionChanges& pending);

OptimizerState state_of_shard(const OptimizerState& whole, const ShardLayout& shard);

}  // namespace gradwire
