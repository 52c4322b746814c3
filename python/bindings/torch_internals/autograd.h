#pragma once

#include <torch/csrc/Exceptions.h>

#include "../gil.h"
#include "torch_internals/saved_variables.h"

/// The private interface to the autograd nodes of Python's custom Functions. The tests are in
/// tests/python/autograd: test_data_parallel.py for DDP, test_shared_parameters.py for the rest.
namespace gradwire::python {

/// Whether `node` is the sink that DistributedDataParallel puts behind its outputs if some
/// parameters may go unused. The GIL need not be held.
bool is_ddp_sink(const Node& node);

/// A scope guard that raises torch's C++ warnings as Python warnings when it ends, as
/// `loss.backward()` does. Call `set_in_exception` if the scope ends by an exception.
using EngineWarnings = torch::PyWarningHandler;

/// The Python object of a node, which for a custom Function is its `ctx`. Needs the GIL.
py::object python_object_of(Node& node);

/// Visits the tensors that a custom Function has saved. Takes the GIL, which guards them.
void visit_saved_of_function(Node& node, const SavedVisitor& visit);

}  // namespace gradwire::python
