#include "optimizer_values.h"

#include <optional>
#include <string>

#include "devices.h"
#include "hooks.h"
#include "optim/embedder_objects.h"
#include "torch_internals/tensor_objects.h"
#include "values.h"

namespace gradwire::python {
namespace {

/// Leaves room for the levels that messages and embedder objects add.
constexpr size_t kOptimizerValueNesting = limits::kNesting / 4;

std::optional<Value> scalar_value(PyObject* object) {
  if (object == Py_None) return Value();
  if (PyBool_Check(object)) return Value{object == Py_True};
  if (PyFloat_CheckExact(object)) return Value{PyFloat_AS_DOUBLE(object)};
  if (is_exact_tensor_or_parameter(object)) return Value{unwrap_tensor(object)};
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return Value{number};
  } else if (PyUnicode_CheckExact(object)) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text != nullptr) return Value{std::string(text, size)};
    PyErr_Clear();  // a lone surrogate
  }
  return std::nullopt;
}

/// An array, or a subclass of a container, as a built-in list. None for other objects.
py::object summary_of(py::handle object) {
  const auto held = py::reinterpret_borrow<py::object>(object);
  if (PyDict_Check(object.ptr())) return checked(PyMapping_Items(object.ptr()));
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    return checked(PySequence_List(object.ptr()));
  }
  const bool has_own_dispatch =
      is_tensor_object(object.ptr()) && to_tensor(object).key_set().has(c10::DispatchKey::Python);
  if (has_own_dispatch || PyType_Check(object.ptr()) || !py::hasattr(held, "tolist")) {
    return py::none();
  }
  return call(held.attr("tolist"));
}

}  // namespace

Value OptimizerValueEncoder::encode(py::handle object, size_t depth) const {
  PyObject* raw = object.ptr();
  if (std::optional<Value> scalar = scalar_value(raw)) return *std::move(scalar);
  const bool may_descend = depth < kOptimizerValueNesting;
  // Containers are read from a copy, since a summary runs Python code.
  if (may_descend && (PyList_CheckExact(raw) || PyTuple_CheckExact(raw))) {
    Value::List items;
    for (const py::handle item : checked(PySequence_Tuple(raw))) {
      items.push_back(encode(item, depth + 1));
    }
    return {std::move(items), PyTuple_CheckExact(raw) != 0};
  }
  if (may_descend && PyDict_CheckExact(raw)) {
    Value::Map map;
    const py::dict copy = checked(PyDict_Copy(raw));
    for (const auto [key, item] : copy) {
      map.items.push_back(encode(key, depth + 1));
      map.items.push_back(encode(item, depth + 1));
    }
    return {std::move(map)};
  }
  return wrap_embedder_object(
      references, std::make_shared<PythonObject>(py::reinterpret_borrow<py::object>(object)),
      reinterpret_cast<uintptr_t>(raw),
      summarize && may_descend ? encode(summary_of(object), depth + 1) : Value());
}

Record OptimizerValueEncoder::options(py::handle group) const {
  Record record;
  const py::dict copy =
      checked(PyDict_Copy(py::dict(py::reinterpret_borrow<py::object>(group)).ptr()));
  for (const auto [key, value] : copy) {
    if (!PyUnicode_Check(key.ptr())) {
      throw py::type_error("the name of an option must be a string, not " +
                           std::string(py::repr(key)));
    }
    auto name = key.cast<std::string>();
    if (name != "params" && name != "param_names") record.emplace(std::move(name), encode(value));
  }
  return record;
}

std::vector<Record> OptimizerValueEncoder::all_options(py::handle groups) const {
  std::vector<Record> records;
  for (const py::handle group : groups) records.push_back(options(group));
  return records;
}

OptimizerState OptimizerValueEncoder::state(const py::tuple& parts) const {
  OptimizerState converted{.groups = all_options(py::object(parts[1])),
                           .shared = encode(py::object(parts[2]))};
  const OptimizerValueEncoder unsummarized{references, /*summarize=*/false};
  const py::dict parameters = py::object(parts[0]);
  for (const auto [index, value] : parameters) {
    converted.parameters[index.cast<size_t>()] = unsummarized.encode(value);
  }
  return converted;
}

py::object to_python_object(const Value& value) {
  if (is_embedder_object(value)) {
    const std::shared_ptr<OwnedObject> local = local_embedder_object(value);
    return local ? PythonObject::in(*local) : decode(embedder_object_payload(value));
  }
  return std::visit(
      [&]<class T>(const T& held) -> py::object {
        if constexpr (std::same_as<T, std::monostate>) {
          return py::none();
        } else if constexpr (std::same_as<T, at::Tensor>) {
          if (!held.is_cpu()) start_accelerators({.tensors = {held}});
          return from_tensor(held);
        } else if constexpr (std::same_as<T, std::shared_ptr<Reference>>) {
          return call(hooks().wrap_handle, held);
        } else if constexpr (std::same_as<T, Bytes>) {
          return py::bytes(held.data);
        } else if constexpr (std::same_as<T, Value::List>) {
          py::list items;
          for (const Value& item : held) items.append(to_python_object(item));
          return value.is_tuple ? py::object(py::tuple(items)) : py::object(items);
        } else if constexpr (std::same_as<T, Value::Map>) {
          py::dict map;
          for (size_t i = 0; i + 1 < held.items.size(); i += 2) {
            map[to_python_object(held.items[i])] = to_python_object(held.items[i + 1]);
          }
          return map;
        } else {
          return py::cast(held);
        }
      },
      value.content);
}

}  // namespace gradwire::python
