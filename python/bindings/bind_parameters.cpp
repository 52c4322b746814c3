#include "autograd/grad_lock.h"
#include "autograd/weight_stash.h"
#include "bind.h"
#include "torch_internals/autograd.h"

namespace gradwire::python {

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
