#pragma once

#include <memory>
#include <string>

#include "optim/algorithms.h"
#include "optim/shard_protocol.h"

/// The options and state of libtorch's optimizers as records, in the form that Python's optimizers
/// give them.
namespace gradwire {

Record record_of(const Algorithm& algorithm, Algorithm::Options& options);
Record record_of(const Algorithm& algorithm, Algorithm::State& state);

/// Ignores a name that is no option of libtorch's: Python's groups hold more, such as `initial_lr`.
void set_option(const Algorithm& algorithm, Algorithm::Options& options, const std::string& name,
                const Value& value);

/// Null if the record holds nothing. Throws if it is not the state of this algorithm.
std::unique_ptr<Algorithm::State> state_from(const Algorithm& algorithm, Record record);

}  // namespace gradwire
