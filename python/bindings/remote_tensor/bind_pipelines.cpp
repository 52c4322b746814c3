#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "../bind.h"
#include "../torch_internals/torch_dispatch.h"
#include "../values.h"
#include "remote_tensor/pipeline_item.h"
#include "remote_tensor/remote_storage.h"
#include "torch_internals/generators.h"

namespace gradwire::python {
namespace {

/// Reads the caller's generator, which moves on only if an item draws. `depth` counts the open
/// pipelines, which may all have read it at the same position.
std::shared_ptr<Pipeline> create_pipeline(uint64_t in_flight, uint64_t depth) {
  const uint64_t position = position_of(at::globalContext().defaultGenerator(at::kCPU));
  return Pipeline::create(in_flight, position + (depth << 48));
}

/// Returns the function's result, and whether it has drawn random numbers.
py::tuple run_item(std::shared_ptr<Pipeline> pipeline, uint64_t index, const py::object& function,
                   const py::object& argument) {
  PipelineItem item(std::move(pipeline), index);
  {
    const WithoutGil released;
    item.start();
  }
  const py::object result = call(function, argument);
  return py::make_tuple(result, item.has_drawn());
}

py::object item_generator() {
  const PipelineItem* item = PipelineItem::current();
  return item != nullptr ? from_stack({item->generator()}) : py::none();
}

void before_backward() {
  if (PipelineItem* item = PipelineItem::current()) item->before_backward();
}

void before_change(const std::string& what) {
  if (PipelineItem* item = PipelineItem::current()) return item->before_change(what.c_str());
  Pipeline::note_change_for_all(what.c_str());
}

void take_turn() {
  if (PipelineItem* item = PipelineItem::current()) item->take_turn();
}

uint64_t count_writes(py::handle tensor) {
  const RemoteStorage* storage = RemoteStorage::of(to_tensor(tensor));
  return storage != nullptr ? storage->writes() : 0;
}

void before_write(py::handle value) {
  const at::Tensor tensor = to_tensor(value);
  const WithoutGil released;
  if (RemoteStorage* storage = RemoteStorage::of(tensor)) storage->order_use(/*is_written=*/true);
}

}  // namespace

void bind_pipelines(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  py::class_<Pipeline, std::shared_ptr<Pipeline>>(module, "Pipeline")
      .def(py::init(&create_pipeline))
      .def("run", run_item)
      .def("give_turn", &Pipeline::give_turn)
      .def("refuse_turns", &Pipeline::refuse_turns)
      .def("progress", &Pipeline::progress)
      .def("cancel", &Pipeline::cancel);
  module.def("is_in_item", [] { return PipelineItem::current() != nullptr; })
      .def("item_generator", item_generator)
      .def("before_backward", before_backward, without_gil)
      .def("before_change", before_change, without_gil)
      .def("take_turn", take_turn, without_gil)
      .def("count_writes", count_writes)
      .def("before_write", before_write);
}

}  // namespace gradwire::python
