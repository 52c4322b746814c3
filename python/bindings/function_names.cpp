#include "function_names.h"

#include <unordered_map>

#include "hooks.h"

namespace gradwire::python {
namespace {

constexpr size_t kMostRemembered = 4096;

/// A cache that the GIL guards. It is never destroyed, and so outlasts the interpreter.
template <class Key, class Item>
std::unordered_map<Key, Item>& cache() {
  static auto* const kEntries = new std::unordered_map<Key, Item>;
  if (kEntries->size() > kMostRemembered) kEntries->clear();
  return *kEntries;
}

/// The module's name, then those of the attributes.
py::tuple path_of(const std::string& name) {
  auto& paths = cache<std::string, py::tuple>();
  if (const auto known = paths.find(name); known != paths.end()) return known->second;
  py::list parts;
  for (size_t start = 0, end = name.find(':'); start <= name.size(); end = name.find('.', start)) {
    end = std::min(end, name.size());
    parts.append(checked(PyUnicode_InternFromString(name.substr(start, end - start).c_str())));
    start = end + 1;
  }
  py::tuple path(std::move(parts));
  cache<std::string, py::tuple>().emplace(name, path);
  return path;
}

py::object follow(py::object found, const py::tuple& path) {
  for (size_t i = 1; i < path.size(); ++i) {
    found = checked(PyObject_GetAttr(found.ptr(), PyTuple_GET_ITEM(path.ptr(), i)));
  }
  return found;
}

py::object imported_module(const py::tuple& path) {
  return py::reinterpret_borrow<py::object>(
      PyDict_GetItem(PyImport_GetModuleDict(), PyTuple_GET_ITEM(path.ptr(), 0)));
}

bool leads_to(const std::string& name, py::handle function) {
  try {
    const py::tuple path = path_of(name);
    const py::object module = imported_module(path);
    return module && follow(module, path).is(function);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

std::string text_attribute(py::handle object, const char* name) {
  const py::object text = py::getattr(object, name, py::none());
  if (!py::isinstance<py::str>(text)) return "";
  return py::bytes(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace")));
}

FunctionName local_name_of(py::handle function) {
  // An address may be reused, which is harmless since every name is checked before it is trusted.
  auto& names = cache<PyObject*, std::string>();
  if (const auto known = names.find(function.ptr()); known != names.end()) {
    std::string name = known->second;
    if (leads_to(name, function)) return {std::move(name), true};
  }
  const std::string qualified = text_attribute(function, "__qualname__");
  if (PyMethod_Check(function.ptr()) == 0 && qualified.find('<') == std::string::npos) {
    const std::string module = text_attribute(function, "__module__") + ":";
    // torch.add calls itself _VariableFunctionsClass.add.
    for (const std::string& name :
         {module + qualified, module + text_attribute(function, "__name__")}) {
      if (!leads_to(name, function)) continue;
      cache<PyObject*, std::string>()[function.ptr()] = name;
      return {name, true};
    }
  }
  return {qualified.empty() ? Py_TYPE(function.ptr())->tp_name : qualified, false};
}

}  // namespace

FunctionName name_of(py::handle function, PeerId callee) {
  FunctionName name = local_name_of(function);
  const bool in_main = name.text.starts_with("__main__:") || name.text.starts_with("__mp_main__:");
  if (name.importable && in_main) {
    name.importable = call(hooks().is_defined_on, function, callee).ptr() == Py_True;
  }
  return name;
}

py::object find_function(const std::string& name) {
  const py::tuple path = path_of(name);
  if (const py::object module = imported_module(path)) {
    try {
      return follow(module, path);
    } catch (const py::error_already_set& error) {
      // Another thread may still be importing the module. Importing it here waits for that.
      if (!error.matches(PyExc_AttributeError)) throw;
    }
  }
  return follow(call(py::module_::import("importlib").attr("import_module"), path[0]), path);
}

}  // namespace gradwire::python
