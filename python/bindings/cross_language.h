#pragma once

#include "gil.h"
#include "wire/payload.h"

/// Python values as a worker of any language can read them. Everything here needs the GIL.
///
/// Unlike `encode`, these never pickle: an instance of a subclass goes as its base, and a container
/// that appears twice goes twice. They raise TypeError for the rest, and say where in the value it
/// is.
namespace gradwire::python {

Payload encode_cross_language(py::handle value);

/// As the list that a function called by name takes.
Payload encode_cross_language_arguments(const py::tuple& arguments);

}  // namespace gradwire::python
