#include <optional>

#include "bind.h"
#include "callbacks.h"
#include "completion.h"
#include "embedder.h"
#include "errors.h"
#include "rpc/profiler_range.h"
#include "runner.h"
#include "runtime/builtins.h"
#include "task_settings.h"
#include "values.h"
#include "waits.h"

namespace gradwire::python {
namespace {

/// What torch's profiler shows of a call. It begins once the function's name is known.
struct Profiled {
  ProfilerRange::Verb verb;
  std::optional<ProfilerRange> range = std::nullopt;
};

/// Calls `send(reference, callee, request, arguments, timeout)`. `to` may be a reference, which
/// stands for its owner and says that the call needs its value.
template <class Send>
auto send_call(Runtime& runtime, py::handle to, py::handle function, py::handle args,
               py::handle kwargs, py::handle seconds, Profiled& profiled, const Send& send) {
  const std::shared_ptr<Reference> reference = reference_in(to);
  const PeerId callee = reference ? reference->owner() : find_member(runtime, to).id;
  const std::optional<Duration> timeout = to_timeout(seconds);
  EncodedCall call = encode_call(callee, function, args, kwargs);
  profiled.range.emplace(profiled.verb, call.request, runtime.peers, callee);
  const WithoutGilIfLarge maybe_released(call.arguments);
  return send(reference, callee, std::move(call.request), call.arguments, timeout);
}

std::shared_ptr<Call> start(Runtime& runtime, py::handle to, py::handle function, py::handle args,
                            py::handle kwargs, py::handle timeout, Profiled& profiled) {
  return send_call(runtime, to, function, args, kwargs, timeout, profiled,
                   [&](const auto& reference, PeerId callee, Request request, const auto&... rest) {
                     return reference
                                ? runtime.references.use(reference, std::move(request), rest...)
                                : runtime.client.start(callee, std::move(request), rest...);
                   });
}

/// A handler that forwards the log by calls would get each of their failures to forward in turn.
void silence_if_logging(Call& call) {
  if (PythonEmbedder::is_logging()) call.unobserved.mark_observed();
}

py::object call_sync(Runtime& runtime, py::handle to, py::handle function, py::handle args,
                     py::handle kwargs, py::handle timeout) {
  Profiled profiled{ProfilerRange::Verb::kSync};
  return await_result(runtime, *start(runtime, to, function, args, kwargs, timeout, profiled));
}

std::shared_ptr<Completion> call_async(Runtime& runtime, py::handle to, py::handle function,
                                       py::handle args, py::handle kwargs, py::handle timeout,
                                       py::handle future) {
  Profiled profiled{ProfilerRange::Verb::kAsync};
  std::shared_ptr<Call> call = start(runtime, to, function, args, kwargs, timeout, profiled);
  silence_if_logging(*call);
  runtime.env().scheduler.note_unawaited_call();
  return Completion::of(runtime.shared_from_this(), future, std::move(call));
}

std::shared_ptr<Reference> call_remote(Runtime& runtime, py::handle to, py::handle function,
                                       py::handle args, py::handle kwargs, py::handle timeout) {
  SavedHooksProbe::of_this_thread().check_now();
  Profiled profiled{ProfilerRange::Verb::kRemote};
  return send_call(runtime, to, function, args, kwargs, timeout, profiled,
                   [&](const auto& reference, PeerId callee, Request request, const auto&... rest) {
                     std::shared_ptr<Reference> created = runtime.references.create(
                         callee, std::move(request), rest..., reference.get());
                     silence_if_logging(*created->creation());
                     return created;
                   });
}

}  // namespace

void bind_calls(py::module_& module, WorkerClass& worker) {
  prepare_runners();
  module.def("check_function_name", check_function_name);

  py::class_<Completion, std::shared_ptr<Completion>>(module, "Completion")
      .def("wait", &Completion::wait)
      .def("cancel_if_unsent", &Completion::cancel_if_unsent)
      .def("add_done_callback", add_done_callback)
      .def("then", then);

  py::class_<TaskSettings>(module, "TaskSettings").def(py::init<>()).def("run", &TaskSettings::run);

  py::class_<Invocation, std::shared_ptr<Invocation>>(module, "Invocation")
      .def("finish", finish)
      .def("fail", [](Invocation& self, py::handle error) { self.fail_here(describe(error)); });

  worker.def("call", call_sync)
      .def("call_async", call_async)
      .def("remote", call_remote)
      .def("watch",
           [](Runtime& self, py::handle future) {
             return std::make_shared<Completion>(self.shared_from_this(), future);
           })
      .def("get_timeout",
           [](Runtime& self) {
             return std::chrono::duration<double>(self.client.default_timeout()).count();
           })
      .def("set_timeout", [](Runtime& self, py::handle seconds) {
        self.client.set_default_timeout(to_timeout(seconds).value_or(Options().rpc_timeout));
      });
}

}  // namespace gradwire::python
