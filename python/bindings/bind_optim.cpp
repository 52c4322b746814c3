#include <optional>
#include <vector>

#include "bind.h"
#include "optim/clipping.h"
#include "values.h"

namespace gradwire::python {
namespace {

py::object step(Runtime& runtime, int64_t context, const py::iterable& parameters,
                py::handle routine, Access access) {
  std::vector<at::Tensor> tensors = to_tensors(parameters);
  py::object result;
  {
    const WithoutGil released;
    runtime.stepper.step(context, tensors, access, [&] {
      std::optional<Span> span;
      if (access == Access::kStep)
        span.emplace(runtime.env().timeline, Mark{.kind = Mark::Kind::kStep, .text = "step"});
      const WithGil gil;
      result = call(routine);
    });
  }
  return result;
}

py::object norms_of(const py::iterable& parameters, double norm_type) {
  const std::vector<at::Tensor> tensors = to_tensors(parameters);
  at::Tensor norms;
  {
    const WithoutGil released;
    norms = gradient_norms(tensors, norm_type);
  }
  return from_tensor(norms);
}

void scale(const py::iterable& parameters, double factor) {
  const std::vector<at::Tensor> tensors = to_tensors(parameters);
  const WithoutGil released;
  scale_gradients(tensors, factor);
}

}  // namespace

void bind_optim(py::module_& module, WorkerClass& worker) {
  py::enum_<Access>(module, "Access")
      .value("STATE", Access::kState)
      .value("CLEAR", Access::kClear)
      .value("NORM", Access::kNorm)
      .value("STEP", Access::kStep)
      .value("LOAD", Access::kLoad);
  worker.def("step", step, py::arg(), py::arg(), py::arg(), py::arg("access") = Access::kState);
  module.def("gradient_norms", norms_of)
      .def("scale_gradients", scale)
      .def("total_norm",
           [](py::handle norms, double norm_type) {
             return from_tensor(total_norm(to_tensor(norms), norm_type));
           })
      .def("clipping_factor", [](py::handle total, double max_norm) {
        return clipping_factor(to_tensor(total), max_norm);
      });
}

}  // namespace gradwire::python
