#pragma once

#include <memory>

#include "gradwire/value.h"
#include "rref/references.h"

/// Objects of the embedder's language inside a Value: an optimizer's class, or an option or a piece
/// of state that is no plain data. The coordinator passes them on unread.
///
/// Such an object is a list that begins with Bytes, which options and state hold nowhere else. It
/// is serialized only when it leaves its worker, so a local shard gets the object itself.
namespace gradwire {

/// `identity` is equal for the same object. `summary` is plain data that stands for the object in
/// comparisons, or nothing.
Value wrap_embedder_object(References& references, std::shared_ptr<OwnedObject> object,
                           uintptr_t identity, Value summary);

bool is_embedder_object(const Value& value);
/// The object itself, or null if it has been serialized.
std::shared_ptr<OwnedObject> local_embedder_object(const Value& wrapped);
/// What OwnedObject::encode made of an object that has been serialized.
Payload embedder_object_payload(const Value& wrapped);

/// `value` in the form that can be sent.
Value serialize_embedder_objects(Value value);

/// `value` with a copy on the CPU of each tensor, safe from changes in place.
Value snapshot(Value value);

/// How `same_value` treats embedder objects that have no summary.
enum class OpaqueObjects : uint8_t {
  /// Local ones by their identity, and serialized ones by their bytes and tensors.
  kCompare,
  kIgnore,
};

/// Compares tensors by their elements, on whichever devices they are.
bool same_value(const Value& one, const Value& other, OpaqueObjects opaque);

}  // namespace gradwire
