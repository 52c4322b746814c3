#include "waits.h"

#include "rpc/call_wait.h"
#include "saved_hooks.h"
#include "values.h"

namespace gradwire::python {

std::optional<Duration> to_timeout(py::handle seconds) {
  constexpr double kLongest = 1e9;
  if (seconds.is_none()) return std::nullopt;
  const double number = PyFloat_AsDouble(seconds.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    throw py::type_error("a timeout is a number of seconds, not " + std::string(py::repr(seconds)));
  }
  if (number == -1) return std::nullopt;
  if (!(number >= 0)) {
    throw py::value_error("a timeout must be positive, or 0 for none, not " +
                          std::string(py::repr(seconds)));
  }
  if (number > kLongest) return Duration::zero();
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(number));
}

void wait_for(Runtime& runtime, Event& event) {
  if (event.is_set()) return;
  runtime.env().refuse_if_inherited();
  const WithoutGil released;
  runtime.env().scheduler.wait(event, kNever);
}

Payload reply_of(Runtime& runtime, Call& call) {
  if (call.failure()) {
    call.unobserved.mark_observed();
    runtime.env().embedder.raise(*call.failure());
  }
  std::optional<WithoutGil> released;  // while tensors are copied to an accelerator
  if (!call.request.devices.empty() && !call.value().frame.blobs.empty()) released.emplace();
  return runtime.codec.open(std::move(call.value()));
}

py::object await_result(Runtime& runtime, Call& call) {
  try {
    const Span span(runtime.env().timeline, CallWait::mark(call));
    wait_for(runtime, call.done());
  } catch (...) {
    runtime.client.cancel_if_unsent(call);
    throw;
  }
  const Payload reply = reply_of(runtime, call);
  SavedHooksProbe::of_this_thread().attach_to(reply);
  return decode(reply);
}

py::object await_local_value(const Reference& reference, Duration timeout) {
  References& references = reference.table();
  std::optional<WithoutGil> released;
  if (!references.slot(reference)->done().is_set()) released.emplace();
  const std::shared_ptr<OwnedObject> value = references.await_value(reference, timeout);
  released.reset();
  return PythonObject::in(*value);
}

}  // namespace gradwire::python
