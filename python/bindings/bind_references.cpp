#include "bind.h"
#include "completion.h"
#include "rpc/profiler_range.h"
#include "values.h"
#include "waits.h"

namespace gradwire::python {
namespace {

py::object to_here(const std::shared_ptr<Reference>& reference, py::handle seconds) {
  const std::shared_ptr<Runtime> runtime = Runtime::of(*reference);
  const std::optional<Duration> timeout = to_timeout(seconds);
  if (reference->is_owner()) {
    return await_local_value(*reference, timeout.value_or(runtime->client.default_timeout()));
  }
  runtime->env().refuse_if_inherited();
  const ProfilerRange range(ProfilerRange::Verb::kSync, {.service = Request::Service::kFetch},
                            runtime->peers, reference->owner());
  Request fetch{.service = Request::Service::kFetch,
                .language = Request::Language::kPython,
                .subject = reference->id()};
  return await_result(*runtime, *runtime->references.use(reference, std::move(fetch), {}, timeout));
}

}  // namespace

void bind_references(py::module_& module, WorkerClass& worker) {
  py::class_<Reference, std::shared_ptr<Reference>>(module, "Handle")
      .def("id", &Reference::id)
      .def("is_owner", &Reference::is_owner)
      .def("worker", Runtime::of)
      .def("owner_id", [](const Reference& self) { return self.owner(); })
      .def("owner",
           [](const Reference& self) {
             self.table().env().refuse_if_inherited();
             return name_and_rank(self.table().peers().member(self.owner()));
           })
      .def("to_here", to_here)
      .def("local_value",
           [](const Reference& self) { return await_local_value(self, Duration::zero()); })
      .def(
          "is_confirmed",
          [](const Reference& self) { return self.table().await_confirmation(self); },
          py::call_guard<WithoutGil>())
      .def("watch_creation",
           [](const Reference& self, py::handle future) -> std::shared_ptr<Completion> {
             if (!self.creation()) return nullptr;
             return Completion::of(Runtime::of(self), future, self.creation());
           });

  worker.def("make_handle", [](Runtime& self, py::object value) {
    return self.references.make(std::make_shared<PythonObject>(std::move(value)));
  });
}

}  // namespace gradwire::python
