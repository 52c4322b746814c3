#pragma once

#include <vector>

#include "gil.h"
#include "optim/shard_protocol.h"
#include "rref/references.h"

/// An optimizer's options and state between Python objects and Values. Everything here needs the
/// GIL.
namespace gradwire::python {

/// An encoder from Python objects to Values. What is not built-in data of an exact type becomes an
/// embedder object.
struct OptimizerValueEncoder {
  Value encode(py::handle object, size_t depth = 0) const;

  /// A parameter group without its parameters and their names.
  Record options(py::handle group) const;
  std::vector<Record> all_options(py::handle groups) const;

  /// From a tuple of the state by parameter index, the groups, and the shared state.
  OptimizerState state(const py::tuple& parts) const;

  References& references;
  /// Whether embedder objects get a summary, for values that are compared.
  bool summarize = true;
};

py::object to_python_object(const Value& value);

}  // namespace gradwire::python
