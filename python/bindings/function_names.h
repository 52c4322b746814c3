#pragma once

#include <string>

#include "base/ids.h"
#include "gil.h"

/// Functions that travel as "module:attribute.path", which spares pickle on both sides. The name is
/// looked up anew for every call, so patching and reloading work as they do locally. Needs the GIL.
namespace gradwire::python {

struct FunctionName {
  std::string text;
  /// If not, the name is only for messages and the function must be pickled.
  bool importable;
};

/// A name in `__main__` is importable only if `callee` has the same definition.
FunctionName name_of(py::handle function, PeerId callee);

/// Imports the module if need be. Throws what Python throws.
py::object find_function(const std::string& name);

}  // namespace gradwire::python
