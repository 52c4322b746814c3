#include "optim/embedder_objects.h"

#include <algorithm>
#include <cmath>
#include <string>

namespace gradwire {
namespace {

// A local object is [identity, summary, reference], and a serialized one is
// [bytes, summary, is pickled, tensors, references].
constexpr size_t kObjectBytes = 0;
constexpr size_t kObjectSummary = 1;
constexpr size_t kObjectReference = 2;
constexpr size_t kObjectIsPickled = 2;
constexpr size_t kObjectTensors = 3;
constexpr size_t kObjectReferences = 4;
constexpr size_t kLocalObjectParts = 3;
constexpr size_t kSerializedObjectParts = 5;

/// Null unless `value` is a list or a map.
Value::List* items_of(Value& value) {
  if (auto* map = std::get_if<Value::Map>(&value.content)) return &map->items;
  return std::get_if<Value::List>(&value.content);
}

bool same_items(const Value::List& some, const Value::List& others, OpaqueObjects opaque) {
  return std::ranges::equal(some, others, [&](const Value& one, const Value& other) {
    return same_value(one, other, opaque);
  });
}

bool same_embedder_object(const Value::List& one, const Value::List& other, OpaqueObjects opaque) {
  if (!std::holds_alternative<std::monostate>(one[kObjectSummary].content)) {
    return same_value(one[kObjectSummary], other[kObjectSummary], opaque);
  }
  if (opaque == OpaqueObjects::kIgnore) return true;
  return one.size() == other.size() && same_value(one[kObjectBytes], other[kObjectBytes], opaque) &&
         (one.size() == kLocalObjectParts ||
          same_value(one[kObjectTensors], other[kObjectTensors], opaque));
}

bool same_tensor(const at::Tensor& one, const at::Tensor& other) {
  if (one.scalar_type() != other.scalar_type() || one.sizes() != other.sizes()) return false;
  if (one.is_meta() || other.is_meta()) return one.is_meta() == other.is_meta();
  const at::Tensor left = one.cpu().to_dense();
  const at::Tensor right = other.cpu().to_dense();
  return left.equal(right) ||
         left.eq(right).logical_or(left.isnan().logical_and(right.isnan())).all().item<bool>();
}

}  // namespace

Value wrap_embedder_object(References& references, std::shared_ptr<OwnedObject> object,
                           uintptr_t identity, Value summary) {
  return {Value::List{
      {Bytes{std::to_string(identity)}}, std::move(summary), {references.make(std::move(object))}}};
}

bool is_embedder_object(const Value& value) {
  const auto* parts = std::get_if<Value::List>(&value.content);
  return parts != nullptr &&
         (parts->size() == kLocalObjectParts || parts->size() == kSerializedObjectParts) &&
         std::holds_alternative<Bytes>(parts->front().content);
}

std::shared_ptr<OwnedObject> local_embedder_object(const Value& wrapped) {
  const auto& parts = wrapped.as<Value::List>();
  if (parts.size() != kLocalObjectParts) return nullptr;
  const Reference& reference = *parts[kObjectReference].as<std::shared_ptr<Reference>>();
  return reference.table().await_value(reference, Duration::zero());
}

Payload embedder_object_payload(const Value& wrapped) {
  const auto& parts = wrapped.as<Value::List>();
  Payload payload{parts.at(kObjectIsPickled).as<bool>() ? Payload::Format::kPickle
                                                        : Payload::Format::kMessagePack,
                  parts.at(kObjectBytes).as<Bytes>().data,
                  from_value<std::vector<at::Tensor>>(parts.at(kObjectTensors))};
  for (const Value& each : parts.at(kObjectReferences).as<Value::List>()) {
    payload.references.push_back(each.as<std::shared_ptr<Reference>>());
  }
  return payload;
}

Value serialize_embedder_objects(Value value) {
  Value::List* items = items_of(value);
  if (items == nullptr) return value;
  for (Value& item : *items) item = serialize_embedder_objects(std::move(item));
  const std::shared_ptr<OwnedObject> object =
      is_embedder_object(value) ? local_embedder_object(value) : nullptr;
  if (!object) return value;
  Payload payload = object->encode();
  Value::List references;
  for (auto& each : payload.references) references.push_back({std::move(each)});
  return {Value::List{{Bytes{std::move(payload.bytes)}},
                      std::move((*items)[kObjectSummary]),
                      {payload.format == Payload::Format::kPickle},
                      to_value(payload.tensors),
                      {std::move(references)}}};
}

Value snapshot(Value value) {
  if (const auto* tensor = std::get_if<at::Tensor>(&value.content)) {
    return {tensor->detach().to(tensor->is_meta() ? at::kMeta : at::kCPU, tensor->scalar_type(),
                                /*non_blocking=*/false, /*copy=*/true)};
  }
  if (Value::List* items = items_of(value)) {
    for (Value& item : *items) item = snapshot(std::move(item));
  }
  return value;
}

bool same_value(const Value& one, const Value& other, OpaqueObjects opaque) {
  if (one.content.index() != other.content.index()) return false;
  return std::visit(
      [&]<class T>(const T& held) {
        const T& theirs = std::get<T>(other.content);
        if constexpr (std::same_as<T, at::Tensor>) {
          return same_tensor(held, theirs);
        } else if constexpr (std::same_as<T, Value::Map>) {
          return same_items(held.items, theirs.items, opaque);
        } else if constexpr (std::same_as<T, Value::List>) {
          return is_embedder_object(one) && is_embedder_object(other)
                     ? same_embedder_object(held, theirs, opaque)
                     : same_items(held, theirs, opaque);
        } else if constexpr (std::same_as<T, double>) {
          return held == theirs || (std::isnan(held) && std::isnan(theirs));
        } else {
          return held == theirs;
        }
      },
      one.content);
}

}  // namespace gradwire
