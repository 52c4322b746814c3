#include "torch_dispatch.h"

#include <torch/csrc/jit/python/pybind_utils.h>

namespace gradwire::python {
namespace {

class LeafGradientHook final : public torch::autograd::FunctionPreHook {
 public:
  using Change = std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>;

  LeafGradientHook(const at::Tensor& leaf, Change change)
      : leaf_(leaf.getIntrusivePtr()), change_(std::move(change)) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    const auto leaf = leaf_.lock();
    if (!leaf || !gradients.front().defined()) return gradients;
    return {change_(at::Tensor(leaf), gradients.front())};
  }

 private:
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> leaf_;
  const Change change_;
};

}  // namespace

c10::OperatorHandle operator_of(py::handle overload) {
  const py::object schema = overload.attr("_schema");
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      schema.attr("name").cast<std::string>().c_str(),
      schema.attr("overload_name").cast<std::string>().c_str());
}

std::vector<c10::IValue> to_stack(const c10::FunctionSchema& schema, py::handle args,
                                  py::handle kwargs) {
  const torch::jit::ToIValueAllowNumbersAsTensors numbers_as_tensors(true);
  return torch::jit::createStackForSchema(
      schema, py::reinterpret_borrow<py::tuple>(args),
      kwargs.is_none() ? py::kwargs() : py::reinterpret_borrow<py::kwargs>(kwargs), std::nullopt);
}

py::object from_stack(std::vector<c10::IValue> results) {
  return torch::jit::createPyObjectForStack(std::move(results));
}

void make_instance_of(py::handle subclass, const at::Tensor& tensor) {
  static PyObject* const kClass = PyUnicode_InternFromString("__class__");
  auto* type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  const auto object = py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
  if (!object || (PyObject_TypeCheck(object.ptr(), type) == 0 &&
                  PyObject_SetAttr(object.ptr(), kClass, subclass.ptr()) != 0)) {
    throw py::error_already_set();
  }
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
}

void set_gradient_hook(const at::Tensor& leaf, LeafGradientHook::Change change) {
  auto& hooks = torch::autograd::impl::materialize_autograd_meta(leaf)->hooks_;
  std::erase_if(hooks,
                [](const auto& hook) { return dynamic_cast<LeafGradientHook*>(hook.get()); });
  hooks.push_back(std::make_unique<LeafGradientHook>(leaf, std::move(change)));
}

}  // namespace gradwire::python
