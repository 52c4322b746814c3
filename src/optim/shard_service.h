#pragma once

#include <string_view>
#include <vector>

#include "optim/shard.h"
#include "optim/step_executor.h"
#include "rref/references.h"

namespace gradwire {

/// The owner's side of the shard protocol, for shards of both languages. Thread-safe.
struct ShardService {
  static std::vector<std::string_view> operations();

  /// The first argument is a reference that this worker owns: the shard, or a parameter while there
  /// is none. Gradients are those of this thread's context, or `.grad` if it has none.
  Value run(std::string_view operation, const Value::List& arguments) const;

  References& references;
  StepExecutor& step_executor;
  /// Makes shards with the optimizer classes of the embedder's language. Null on a C++ worker.
  const ShardFactory* embedder_factory;
};

}  // namespace gradwire
