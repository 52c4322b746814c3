#pragma once

#include "optim/shard.h"

namespace gradwire::python {

/// Makes shards that run Python's optimizer classes, through `gradwire.optim._shard`.
const ShardFactory& python_shard_factory();

}  // namespace gradwire::python
