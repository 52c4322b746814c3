#include "base/text.h"
#include "bind.h"
#include "errors.h"
#include "observe/observer.h"
#include "observe/status/status_table.h"
#include "observe/trace/tracing.h"
#include "waits.h"

namespace gradwire::python {
namespace {

using namespace py::literals;

/// As `to_timeout`, where there is no default for -1 or None to stand for.
Duration to_wait_limit(py::handle seconds) {
  if (const std::optional<Duration> timeout = to_timeout(seconds)) return *timeout;
  throw py::value_error("a timeout must be positive, or 0 for none, not " +
                        std::string(py::repr(seconds)));
}

py::list to_python(const std::vector<LinkStatus>& links) {
  py::list list;
  for (const LinkStatus& link : links) {
    list.append(py::dict("peer"_a = to_text(link.peer), "kind"_a = to_text(link.kind),
                         "bytes_sent"_a = link.bytes_sent, "bytes_received"_a = link.bytes_received,
                         "messages_sent"_a = link.messages_sent,
                         "messages_received"_a = link.messages_received));
  }
  return list;
}

py::dict to_python(const WorkerStatus& worker) {
  return py::dict("name"_a = worker.name, "rank"_a = worker.rank,
                  "state"_a = word_for(worker.state), "reason"_a = to_text(worker.reason),
                  "calls"_a = worker.calls, "contexts"_a = worker.contexts,
                  "values"_a = worker.values, "references"_a = worker.references,
                  "links"_a = to_python(worker.links));
}

py::dict to_python(const CallStatus& call) {
  return py::dict("caller"_a = to_text(call.caller), "callee"_a = to_text(call.callee),
                  "function"_a = to_text(call.function), "state"_a = word_for(call.state),
                  "seconds"_a = std::chrono::duration<double>(call.age).count(),
                  "timed_out"_a = call.timed_out);
}

py::tuple gather_status(Runtime& runtime, py::handle seconds) {
  const Duration timeout = to_wait_limit(seconds);
  const Status status = [&] {
    const WithoutGil released;
    return runtime.observer().status.gather(timeout);
  }();
  py::list workers;
  py::list calls;
  for (const WorkerStatus& worker : status.workers) workers.append(to_python(worker));
  for (const CallStatus& call : status.calls) calls.append(to_python(call));
  return py::make_tuple(workers, calls, concat(status));
}

/// Runs `action` without the GIL, and raises its FileError as the matching OSError.
template <class Action>
auto on_file(const Action& action) {
  try {
    const WithoutGil released;
    return action();
  } catch (const FileError& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code(), to_text(error.what())).ptr());
    throw py::error_already_set();
  }
}

std::unique_ptr<Tracing> start_trace(Runtime& runtime, const std::string& path,
                                     py::handle seconds) {
  const Duration timeout = to_wait_limit(seconds);
  return on_file(
      [&] { return std::make_unique<Tracing>(runtime.observer().collector, path, timeout); });
}

}  // namespace

void bind_observing(py::module_& module, WorkerClass& worker) {
  py::class_<Tracing>(module, "Tracing").def("finish", [](Tracing& self) {
    on_file([&] { self.finish(); });
  });
  worker.def("trace", start_trace).def("status", gather_status).def("links", [](Runtime& self) {
    self.env().refuse_if_inherited();
    return to_python(self.observer().status.links());
  });
}

}  // namespace gradwire::python
