#pragma once

#include <optional>
#include <vector>

#include "gil.h"
#include "rpc/invocation.h"

/// Python values to and from payloads. Everything here needs the GIL, unless it says otherwise.
namespace gradwire::python {

/// Built-in data, tensors and references go as MessagePack, which is several times faster for small
/// values. Anything else is pickled, for `reader` or without one for any member.
Payload encode(py::handle value, std::optional<PeerId> reader = std::nullopt);
py::object decode(const Payload& payload);

/// Null unless `value` is an RRef.
std::shared_ptr<Reference> reference_in(py::handle value);

at::Tensor to_tensor(py::handle value);
/// None becomes an undefined tensor.
std::vector<at::Tensor> to_tensors(const py::iterable& values);
py::object from_tensor(const at::Tensor& tensor);

/// A guard that releases the GIL if sending `payload` takes long enough to be worth that.
class WithoutGilIfLarge {
 public:
  explicit WithoutGilIfLarge(const Payload& payload);

 private:
  std::optional<WithoutGil> released_;
};

/// A Python object as the value of a reference. Needs no GIL to encode or drop.
class PythonObject final : public OwnedObject {
 public:
  explicit PythonObject(py::object object) : object_(std::move(object)) {}

  Payload encode() const override;
  Payload encode_cross_language() const override;

  /// Throws if `value` is of another language.
  static py::object in(const OwnedObject& value);

 private:
  std::vector<at::Tensor> plain_tensors() const override;

  const GilSafeObject object_;
};

}  // namespace gradwire::python
