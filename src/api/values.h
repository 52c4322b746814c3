#pragma once

#include "gradwire/detail/box.h"
#include "rpc/invocation.h"

/// C++ values to and from payloads.
namespace gradwire {

Payload to_payload(const Value& value);
Value from_payload(const Payload& payload);

/// A C++ object as the value of a reference.
class BoxedObject final : public Object {
 public:
  explicit BoxedObject(detail::Box box) : box(std::move(box)) {}

  Payload encode() const override { return to_payload(box.encode()); }

  const detail::Box box;
};

}  // namespace gradwire
