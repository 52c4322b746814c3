#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>

#include "autograd/grad_lock.h"
#include "autograd/weight_stash.h"
#include "bind.h"

namespace gradwire::python {
namespace {

void visit_saved_of_function(Node& node, const SavedVisitor& visit) {
  const WithGil gil;
  const py::object function = checked(torch::autograd::functionToPyObject(node.getptr()));
  auto& saved = reinterpret_cast<THPFunction*>(function.ptr())->saved_variables;
  // By index, since the visitor may let go of the GIL.
  for (size_t i = 0; i < saved.size(); ++i) visit(saved[i]);  // NOLINT(modernize-loop-convert)
}

}  // namespace

void bind_parameters(py::module_& module) {
  set_python_saved_visitor(visit_saved_of_function);
  module.def("hold_parameters", [] {
    const WithoutGil released;
    ParameterLock::Reader::hold_current();
  });
  module.def("is_stepping", GradLock::is_held_by_this_thread);
  module.def("stashed_weights", WeightUpdate::copies);
}

}  // namespace gradwire::python
