#pragma once

#include "gradwire/detail/box.h"
#include "rpc/invocation.h"
#include "wire/values.h"

namespace gradwire {

/// A C++ object as the value of a reference.
class BoxedObject final : public OwnedObject {
 public:
  explicit BoxedObject(detail::Box box) : box(std::move(box)) {}

  Payload encode() const override { return to_payload(box.encode()); }

  const detail::Box box;

 private:
  std::vector<at::Tensor> plain_tensors() const override {
    if (box.holds(typeid(at::Tensor))) return {box.in_place<at::Tensor>()};
    if (box.holds(typeid(std::vector<at::Tensor>))) return box.in_place<std::vector<at::Tensor>>();
    return {};
  }
};

}  // namespace gradwire
