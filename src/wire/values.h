#pragma once

#include "gradwire/value.h"
#include "wire/payload.h"

/// C++ values to and from payloads.
namespace gradwire {

Payload to_payload(const Value& value);
Value from_payload(const Payload& payload);

}  // namespace gradwire
