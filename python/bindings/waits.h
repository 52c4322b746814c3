#pragma once

#include <optional>

#include "gil.h"
#include "runtime/runtime.h"

/// Waiting on behalf of Python. These need the GIL, and give it up while they wait.
namespace gradwire::python {

/// Seconds as PyTorch takes them: -1 or None for the default, 0 for no timeout.
std::optional<Duration> to_timeout(py::handle seconds);

void wait_for(Runtime& runtime, Event& event);

/// The reply to a call that is done. Raises its failure.
Payload reply_of(Runtime& runtime, Call& call);

/// Waits for `call` first. If that is interrupted, drops the request if it has not left yet.
py::object await_result(Runtime& runtime, Call& call);

py::object await_local_value(const Reference& reference, Duration timeout);

}  // namespace gradwire::python
