#include "values.h"

#include <span>

#include "cross_language.h"
#include "devices.h"
#include "hooks.h"
#include "rref/references.h"
#include "torch_internals/tensor_objects.h"
#include "wire/message_pack.h"

namespace gradwire::python {
namespace {

using message_pack::Extension;
using message_pack::Packer;

/// A MessagePack encoder for exact built-in types only, so that what arrives is what pickle would
/// have given.
class BuiltinEncoder {
 public:
  explicit BuiltinEncoder(Payload& payload) : packer_(payload) {}

  /// False if the value needs pickle. Runs no Python code, so containers cannot change under it.
  bool encode(PyObject* value, size_t depth = 1) {
    PyTypeObject* type = Py_TYPE(value);
    if (is_tensor_class(type)) {
      packer_.pack_tensor(unwrap_tensor(value));
    } else if (value == Py_None) {
      packer_->pack_nil();
    } else if (type == &PyBool_Type) {
      value == Py_True ? packer_->pack_true() : packer_->pack_false();
    } else if (type == &PyLong_Type) {
      int overflow = 0;
      packer_->pack_int64(PyLong_AsLongLongAndOverflow(value, &overflow));
      return overflow == 0;
    } else if (type == &PyFloat_Type) {
      packer_.pack_real(PyFloat_AS_DOUBLE(value));
    } else if (type == &PyUnicode_Type || type == &PyBytes_Type) {
      return encode_string(value);
    } else if (type == &PyTuple_Type || type == &PyList_Type || type == &PyDict_Type) {
      return depth < limits::kNesting && encode_container(value, depth + 1);
    } else if (type == reinterpret_cast<PyTypeObject*>(hooks().rref_type.ptr())) {
      packer_.pack_reference(reference_in(value));
    } else {
      return false;
    }
    return true;
  }

 private:
  /// Pickle keeps an object that appears twice as one; here it would be copied.
  bool is_repeated(PyObject* value) { return Py_REFCNT(value) > 1 && !seen_.insert(value).second; }

  bool encode_string(PyObject* value) {
    constexpr Py_ssize_t kCheapToRepeat = 256;
    const bool is_bytes = PyBytes_CheckExact(value);
    Py_ssize_t size = is_bytes ? PyBytes_GET_SIZE(value) : 0;
    const char* data = is_bytes ? PyBytes_AS_STRING(value) : PyUnicode_AsUTF8AndSize(value, &size);
    if (data == nullptr) PyErr_Clear();  // a lone surrogate
    if (data == nullptr || size > INT32_MAX) return false;
    if (size > kCheapToRepeat && is_repeated(value)) return false;
    if (is_bytes) {
      packer_.pack_bytes({data, static_cast<size_t>(size)});
    } else {
      packer_.pack_text({data, static_cast<size_t>(size)});
    }
    return true;
  }

  bool encode_container(PyObject* value, size_t depth) {
    const bool is_tuple = PyTuple_CheckExact(value);
    if (!(is_tuple && PyTuple_GET_SIZE(value) == 0) && is_repeated(value)) return false;
    if (PyDict_CheckExact(value)) {
      packer_->pack_map(Packer::checked(PyDict_GET_SIZE(value)));
      PyObject* key = nullptr;
      PyObject* item = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item) != 0;) {
        if (!encode(key, depth) || !encode(item, depth)) return false;
      }
      return true;
    }
    const std::span items(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value));
    packer_->pack_array(Packer::checked(items.size() + (is_tuple ? 1 : 0)));
    if (is_tuple) packer_->pack_ext(0, static_cast<int8_t>(Extension::kTuple));
    return std::ranges::all_of(items, [&](PyObject* item) { return encode(item, depth); });
  }

  Packer packer_;
  ska::flat_hash_set<PyObject*> seen_;
};

py::object wrap(const std::shared_ptr<Reference>& reference) {
  return call(hooks().wrap_handle, reference);
}

py::object decode_builtins(const msgpack::object& object, const Payload& payload);

py::object decode_text(const msgpack::object_str& text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.ptr, text.size, nullptr);
  if (decoded != nullptr || PyErr_ExceptionMatches(PyExc_UnicodeError) == 0)
    return checked(decoded);
  PyErr_Clear();
  throw Error("Python cannot read a std::string that is not UTF-8; send it as gradwire::Bytes");
}

py::object decode_map(std::span<const msgpack::object_kv> items, const Payload& payload) {
  py::object map = py::dict();
  for (const msgpack::object_kv& item : items) {
    const py::object key = decode_builtins(item.key, payload);
    if (PyDict_SetItem(map.ptr(), key.ptr(), decode_builtins(item.val, payload).ptr()) == 0)
      continue;
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw py::error_already_set();
    PyErr_Clear();
    throw Error("Python cannot read a map with a list or a map in its keys; use a tuple or a pair");
  }
  return map;
}

py::object decode_array(std::span<const msgpack::object> items, const Payload& payload) {
  const bool is_tuple = !items.empty() && message_pack::is_extension(items[0], Extension::kTuple);
  if (is_tuple) items = items.subspan(1);
  const auto size = std::ssize(items);
  py::object sequence = checked(is_tuple ? PyTuple_New(size) : PyList_New(size));
  for (size_t i = 0; i < items.size(); ++i) {
    PyObject* item = decode_builtins(items[i], payload).release().ptr();
    PySequence_Fast_ITEMS(sequence.ptr())[i] = item;
  }
  return sequence;
}

py::object decode_builtins(const msgpack::object& object, const Payload& payload) {
  switch (object.type) {
    case msgpack::type::NIL:
      return py::none();
    case msgpack::type::BOOLEAN:
      return py::bool_(object.via.boolean);
    case msgpack::type::POSITIVE_INTEGER:
      return py::int_(object.via.u64);
    case msgpack::type::NEGATIVE_INTEGER:
      return py::int_(object.via.i64);
    case msgpack::type::FLOAT32:
    case msgpack::type::FLOAT64:
      return py::float_(object.via.f64);
    case msgpack::type::STR:
      return decode_text(object.via.str);
    case msgpack::type::BIN:
      return py::bytes(object.via.bin.ptr, object.via.bin.size);
    case msgpack::type::ARRAY:
      return decode_array({object.via.array.ptr, object.via.array.size}, payload);
    case msgpack::type::MAP:
      return decode_map({object.via.map.ptr, object.via.map.size}, payload);
    case msgpack::type::EXT:
      break;
  }
  if (message_pack::is_extension(object, Extension::kTensor)) {
    return from_tensor(message_pack::indexed(object.via.ext, payload.tensors));
  }
  if (message_pack::is_extension(object, Extension::kReference)) {
    return wrap(message_pack::indexed(object.via.ext, payload.references));
  }
  throw ProtocolError("an unknown kind of value");
}

}  // namespace

Payload encode(py::handle value, std::optional<PeerId> reader) {
  Payload payload;
  if (BuiltinEncoder(payload).encode(value.ptr())) return payload;

  const py::tuple parts =
      call(hooks().dumps, value, reader ? py::object(py::int_(*reader)) : py::none());
  payload = {Payload::Format::kPickle, py::bytes(parts[0])};
  for (const py::handle tensor : parts[1]) payload.tensors.push_back(to_tensor(tensor));
  for (const py::handle rref : parts[2]) payload.references.push_back(reference_in(rref));
  return payload;
}

py::object decode(const Payload& payload) {
  start_accelerators(payload);
  if (payload.format == Payload::Format::kMessagePack) {
    msgpack::zone zone(message_pack::kZoneBytes);
    return decode_builtins(message_pack::unpack(payload, zone), payload);
  }
  py::list tensors;
  for (const at::Tensor& tensor : payload.tensors) tensors.append(from_tensor(tensor));
  py::list rrefs;
  for (const auto& reference : payload.references) rrefs.append(wrap(reference));
  return call(hooks().loads, py::bytes(payload.bytes), tensors, rrefs);
}

std::shared_ptr<Reference> reference_in(py::handle value) {
  auto* type = reinterpret_cast<PyTypeObject*>(hooks().rref_type.ptr());
  if (PyObject_TypeCheck(value.ptr(), type) == 0) return nullptr;
  static PyObject* const kHandle = PyUnicode_InternFromString("_handle");
  return checked(PyObject_GetAttr(value.ptr(), kHandle)).cast<std::shared_ptr<Reference>>();
}

at::Tensor to_tensor(py::handle value) {
  if (is_tensor_object(value.ptr())) return unwrap_tensor(value.ptr());
  throw py::type_error(std::string("expected a tensor, got ") + Py_TYPE(value.ptr())->tp_name);
}

std::vector<at::Tensor> to_tensors(const py::iterable& values) {
  std::vector<at::Tensor> tensors;
  for (const py::handle value : values) {
    tensors.push_back(value.is_none() ? at::Tensor() : to_tensor(value));
  }
  return tensors;
}

py::object from_tensor(const at::Tensor& tensor) {
  return wrap_tensor(tensor);
}

WithoutGilIfLarge::WithoutGilIfLarge(const Payload& payload) {
  constexpr size_t kLarge = 512 * limits::kKiB;
  size_t size = payload.bytes.size();
  for (const at::Tensor& tensor : payload.tensors) {
    const bool plain = tensor.is_cpu() && tensor.layout() == at::kStrided;
    size += plain ? tensor.numel() * tensor.element_size() : kLarge;
  }
  if (size >= kLarge) released_.emplace();
}

Payload PythonObject::encode() const {
  const WithGil gil;
  return python::encode(object_.get());
}

Payload PythonObject::encode_cross_language() const {
  const WithGil gil;
  return python::encode_cross_language(object_.get());
}

std::vector<at::Tensor> PythonObject::plain_tensors() const {
  constexpr size_t kMostItems = 4096;
  const WithGil gil;
  std::vector<at::Tensor> tensors;
  std::vector<PyObject*> items{object_.get().ptr()};
  for (size_t i = 0; i < items.size(); ++i) {
    PyObject* item = items[i];
    if (PyList_Check(item) || PyTuple_Check(item)) {
      const size_t count = std::min<size_t>(Py_SIZE(item), kMostItems - items.size());
      std::copy_n(PySequence_Fast_ITEMS(item), count, std::back_inserter(items));
    } else if (PyDict_Check(item)) {
      PyObject* value = nullptr;
      Py_ssize_t place = 0;
      while (items.size() < kMostItems && PyDict_Next(item, &place, nullptr, &value) != 0)
        items.push_back(value);
    } else if (is_exact_tensor_or_parameter(item)) {
      tensors.push_back(unwrap_tensor(item));
    }
  }
  return tensors;
}

py::object PythonObject::in(const OwnedObject& value) {
  if (const auto* ours = dynamic_cast<const PythonObject*>(&value)) return ours->object_.get();
  throw Error("the value of this reference is not a Python object");
}

}  // namespace gradwire::python
