#include "autograd.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>

#include "torch_internals/engine.h"

namespace gradwire::python {

bool is_ddp_sink(const Node& node) {
  return is_python_function(node) && node.name() == "_DDPSinkBackward";
}

py::object python_object_of(Node& node) {
  return checked(torch::autograd::functionToPyObject(node.getptr()));
}

void visit_saved_of_function(Node& node, const SavedVisitor& visit) {
  const WithGil gil;
  const py::object function = python_object_of(node);
  auto& saved = reinterpret_cast<THPFunction*>(function.ptr())->saved_variables;
  // By index, since the visitor may release the GIL.
  for (size_t i = 0; i < saved.size(); ++i) visit(saved[i]);  // NOLINT(modernize-loop-convert)
}

}  // namespace gradwire::python
