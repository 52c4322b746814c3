#pragma once

#include <functional>

#include "gil.h"
#include "wire/payload.h"

/// Accelerator streams for Python's values. Everything here needs the GIL.
namespace gradwire::python {

/// Makes a future's result safe to use on the streams of the thread that is reading it.
/// Empty if there is nothing to do. It may be called only while the result lives.
using OnRead = std::function<void()>;

/// For the value that this thread has just decoded from `payload`.
OnRead on_read_of_reply(const Payload& payload);
/// For a value that this thread has just computed.
OnRead on_read_of_value(py::handle value);

/// Python's side of torch sets up an accelerator, its seed for one, when it first makes a tensor
/// there. This does so for tensors that have arrived.
void start_accelerators(const Payload& payload);

}  // namespace gradwire::python
