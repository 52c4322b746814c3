#pragma once

#include "optim/shard.h"

namespace gradwire {

/// Makes shards that run libtorch's optimizers, given an Algorithm's name. Every worker has it.
const ShardFactory& libtorch_shard_factory();

}  // namespace gradwire
