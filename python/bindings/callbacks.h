#pragma once

#include "completion.h"

/// The callbacks of gradwire's futures. Ctrl-C can land between any two Python instructions, so all
/// the bookkeeping around the user's function is native. These need the GIL.
namespace gradwire::python {

/// Calls `callback(future)` once `future`, whose native half is `completion`, is done. Logs what
/// that raises.
void add_done_callback(Completion& completion, py::object future, py::object callback);

/// The same, but the outcome completes `child`, a new future whose attributes this sets.
void then(Completion& completion, py::object future, py::object callback, py::object child);

}  // namespace gradwire::python
