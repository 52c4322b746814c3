#include "devices.h"

#include <pybind11/stl.h>

#include <memory>

#include "bind.h"
#include "device/device_map.h"
#include "device/streams.h"
#include "torch_internals/tensor_objects.h"
#include "values.h"

namespace gradwire::python {
namespace {

OnRead sync_on_read(StreamSync::Tensors tensors) {
  auto stream_sync = std::make_shared<StreamSync>();
  stream_sync->record();
  return [stream_sync, tensors = std::move(tensors)] { stream_sync->wait(tensors); };
}

void check_device_map(const DeviceMap::Names& names) {
  try {
    DeviceMap::parse(names);
  } catch (const Error& error) {
    throw py::value_error(error.what());
  }
}

}  // namespace

OnRead on_read_of_reply(const Payload& payload) {
  std::vector<at::Tensor> tensors = on_accelerators(payload.tensors);
  if (tensors.empty()) return nullptr;
  // Unpickling can run kernels. Otherwise the tensors are there for any stream.
  if (payload.format == Payload::Format::kPickle) {
    return sync_on_read([tensors = std::move(tensors)] { return tensors; });
  }
  return [tensors = std::move(tensors)] {
    for (const at::Tensor& tensor : tensors) record_current_stream(tensor);
  };
}

OnRead on_read_of_value(py::handle value) {
  if (current_streams().empty()) return nullptr;
  return sync_on_read([value] { return encode(value).tensors; });
}

void start_accelerators(const Payload& payload) {
  for (const at::Tensor& tensor : payload.tensors) {
    if (is_on_accelerator(tensor)) initialize_device_in_python(tensor.device());
  }
}

void bind_devices(py::module_& module) {
  module.def("check_device_map", check_device_map);
}

}  // namespace gradwire::python
