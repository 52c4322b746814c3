#include "cross_language.h"

#include <string>

#include "base/text.h"
#include "torch_internals/dense_tensors.h"
#include "torch_internals/tensor_objects.h"
#include "values.h"
#include "wire/message_pack.h"

namespace gradwire::python {
namespace {

using message_pack::Extension;
using message_pack::Packer;

/// The containers on the way out add to `path`.
struct Unreadable {
  std::string what;
  std::string path = {};
};

class CrossLanguageEncoder {
 public:
  explicit CrossLanguageEncoder(Payload& payload) : payload_(payload), packer_(payload) {}

  void encode(py::handle value) {
    PyObject* object = value.ptr();
    if (is_tensor_object(object)) {
      encode_tensor(value);
    } else if (value.is_none()) {
      packer_->pack_nil();
    } else if (PyBool_Check(object)) {
      object == Py_True ? packer_->pack_true() : packer_->pack_false();
    } else if (PyFloat_Check(object)) {
      packer_.pack_real(PyFloat_AS_DOUBLE(object));
    } else if (PyUnicode_Check(object)) {
      encode_text(value);
    } else if (PyBytes_Check(object)) {
      packer_.pack_bytes({PyBytes_AS_STRING(object), static_cast<size_t>(Py_SIZE(object))});
    } else if (PyByteArray_Check(object)) {
      packer_.pack_bytes({PyByteArray_AS_STRING(object), static_cast<size_t>(Py_SIZE(object))});
    } else if (PyTuple_Check(object) || PyList_Check(object)) {
      encode_items(checked(PySequence_Tuple(object)), PyTuple_Check(object));
    } else if (PyDict_Check(object)) {
      encode_map(checked(PyMapping_Items(object)));
    } else if (std::shared_ptr<Reference> reference = reference_in(value)) {
      packer_.pack_reference(std::move(reference));
    } else {
      encode_integer(value);
    }
  }

  /// Containers are read from a copy, since a subclass's methods let other threads run.
  void encode_items(const py::tuple& items, bool as_tuple) {
    enter();
    packer_->pack_array(Packer::checked(items.size() + (as_tuple ? 1 : 0)));
    if (as_tuple) packer_->pack_ext(0, static_cast<int8_t>(Extension::kTuple));
    for (size_t i = 0; i < items.size(); ++i) {
      encode_at(PyTuple_GET_ITEM(items.ptr(), i), [i] { return concat("[", i, "]"); });
    }
    --depth_;
  }

 private:
  [[noreturn]] static void refuse_type(py::handle value) {
    throw Unreadable{concat("of type ", Py_TYPE(value.ptr())->tp_name)};
  }

  void encode_tensor(py::handle value) {
    const at::Tensor& tensor = unwrap_tensor(value.ptr());
    if (!has_python_dispatch(tensor)) return packer_.pack_tensor(tensor);
    if (std::string_view(Py_TYPE(value.ptr())->tp_name) != "AsyncCollectiveTensor") {
      refuse_type(value);
    }
    // Its copy waits for the collective, and is a plain tensor in the same graph.
    const at::AutoGradMode recording(true);
    packer_.pack_tensor(to_tensor(call(value.attr("clone"))));
  }

  void encode_map(const py::list& entries) {
    enter();
    packer_->pack_map(Packer::checked(entries.size()));
    for (const py::handle each : entries) {
      const py::tuple entry = py::reinterpret_borrow<py::object>(each);
      const py::object key = entry[0];
      encode_at(key, [] { return std::string("'s key"); });
      encode_at(py::object(entry[1]), [&] { return concat("[", std::string(py::repr(key)), "]"); });
    }
    --depth_;
  }

  template <class Describe>
  void encode_at(py::handle item, const Describe& step) {
    try {
      encode(item);
    } catch (Unreadable& unreadable) {
      unreadable.path.insert(0, step());
      throw;
    }
  }

  void encode_text(py::handle text) {
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    if (data == nullptr) {
      PyErr_Clear();
      throw Unreadable{"a string with a lone surrogate"};
    }
    packer_.pack_text({data, static_cast<size_t>(size)});
  }

  /// Also NumPy's integers, which are no subclass of int.
  void encode_integer(py::handle value) {
    if (PyIndex_Check(value.ptr()) == 0 || PySequence_Check(value.ptr()) != 0) refuse_type(value);
    int overflow = 0;
    const py::object integer = checked(PyNumber_Index(value.ptr()));
    packer_->pack_int64(PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow));
    if (overflow != 0) throw Unreadable{"an integer of more than 64 bits"};
  }

  void enter() {
    if (++depth_ > limits::kNesting) {
      throw py::value_error(
          concat("only Python can read a value that contains itself, or is nested "
                 "more than ",
                 limits::kNesting, " deep"));
    }
    // Containers that share their items can make a small value take any amount of room.
    Packer::checked(payload_.bytes.size());
  }

  Payload& payload_;
  Packer packer_;
  size_t depth_ = 0;
};

template <class Encode>
Payload encode_as(const char* name, const Encode& encode) {
  Payload payload;
  try {
    CrossLanguageEncoder encoder(payload);
    encode(encoder);
  } catch (const Unreadable& unreadable) {
    throw py::type_error(concat(
        name, unreadable.path, " is ", unreadable.what,
        ", which only Python can read. Calls by name, and C++ workers, take None, bools, 64-bit "
        "integers, floats, strings, bytes, tensors, RRefs, and lists, tuples and dicts of those"));
  }
  return payload;
}

}  // namespace

Payload encode_cross_language(py::handle value) {
  return encode_as("value", [&](CrossLanguageEncoder& encoder) { encoder.encode(value); });
}

Payload encode_cross_language_arguments(const py::tuple& arguments) {
  return encode_as("args",
                   [&](CrossLanguageEncoder& encoder) { encoder.encode_items(arguments, false); });
}

}  // namespace gradwire::python
