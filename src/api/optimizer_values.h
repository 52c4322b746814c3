#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "gradwire/value.h"
#include "optim/algorithms.h"

/// An optimizer's options and state as values, in the form that Python's optimizers give them.
namespace gradwire {

using Record = std::map<std::string, Value>;
/// A group's place in its owner's share, the name of an option, and its value.
using Changes = std::vector<std::tuple<size_t, std::string, Value>>;

Record record_of(const Algorithm& algorithm, Algorithm::Options& options);
Record record_of(const Algorithm& algorithm, Algorithm::State& state);

/// Ignores a name that is no option of libtorch's: Python's groups hold more, such as `initial_lr`.
void set_option(const Algorithm& algorithm, Algorithm::Options& options, const std::string& name,
                const Value& value);

/// Null if the record holds nothing. Throws if it is not the state of this algorithm.
std::unique_ptr<Algorithm::State> state_from(const Algorithm& algorithm, Record record);

}  // namespace gradwire
