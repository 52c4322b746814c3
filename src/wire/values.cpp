#include "wire/values.h"

#include <array>
#include <span>

#include "base/text.h"
#include "wire/message_pack.h"

namespace gradwire {
namespace {

using message_pack::Extension;
using message_pack::Packer;

class Encoder {
 public:
  explicit Encoder(Payload& payload) : packer_(payload) {}

  void encode(const Value& value) {
    is_tuple_ = value.is_tuple;
    std::visit(*this, value.content);
  }

  void operator()(std::monostate /*nothing*/) { packer_->pack_nil(); }
  void operator()(bool flag) { flag ? packer_->pack_true() : packer_->pack_false(); }
  void operator()(int64_t number) { packer_->pack_int64(number); }
  void operator()(double number) { packer_.pack_real(number); }
  void operator()(const std::string& text) { packer_.pack_text(text); }
  void operator()(const Bytes& bytes) { packer_.pack_bytes(bytes.data); }
  void operator()(const at::Tensor& tensor) { packer_.pack_tensor(tensor); }
  void operator()(const std::shared_ptr<Reference>& reference) {
    if (!reference) throw Error("cannot send a reference that has been moved from");
    packer_.pack_reference(reference);
  }
  void operator()(const Value::List& list) {
    packer_->pack_array(Packer::checked(list.size() + (is_tuple_ ? 1 : 0)));
    if (is_tuple_) packer_->pack_ext(0, static_cast<int8_t>(Extension::kTuple));
    encode_all(list);
  }
  void operator()(const Value::Map& map) {
    if (map.items.size() % 2 != 0) throw Error("a map has a key without a value");
    packer_->pack_map(Packer::checked(map.items.size() / 2));
    encode_all(map.items);
  }

 private:
  void encode_all(const Value::List& items) {
    if (++depth_ > limits::kNesting) {
      throw Error(concat("cannot send values nested more than ", limits::kNesting, " deep"));
    }
    for (const Value& item : items) encode(item);
    --depth_;
  }

  Packer packer_;
  size_t depth_ = 0;
  bool is_tuple_ = false;  // of the value being visited
};

Value decode(const msgpack::object& object, const Payload& payload) {
  switch (object.type) {
    case msgpack::type::NIL:
      return {};
    case msgpack::type::BOOLEAN:
      return {object.via.boolean};
    case msgpack::type::POSITIVE_INTEGER:
      return to_value(object.via.u64);
    case msgpack::type::NEGATIVE_INTEGER:
      return {object.via.i64};
    case msgpack::type::FLOAT32:
    case msgpack::type::FLOAT64:
      return {object.via.f64};
    case msgpack::type::STR:
      return {std::string(object.via.str.ptr, object.via.str.size)};
    case msgpack::type::BIN:
      return {Bytes{std::string(object.via.bin.ptr, object.via.bin.size)}};
    case msgpack::type::ARRAY: {
      Value::List list;
      list.reserve(object.via.array.size);
      for (const msgpack::object& item : std::span(object.via.array.ptr, object.via.array.size)) {
        if (!message_pack::is_extension(item, Extension::kTuple))
          list.push_back(decode(item, payload));
      }
      const bool is_tuple = list.size() < object.via.array.size;
      return {std::move(list), is_tuple};
    }
    case msgpack::type::MAP: {
      Value::Map map;
      for (const msgpack::object_kv& item : std::span(object.via.map.ptr, object.via.map.size)) {
        map.items.push_back(decode(item.key, payload));
        map.items.push_back(decode(item.val, payload));
      }
      return {std::move(map)};
    }
    case msgpack::type::EXT:
      break;
  }
  if (message_pack::is_extension(object, Extension::kTensor)) {
    return {message_pack::indexed(object.via.ext, payload.tensors)};
  }
  if (message_pack::is_extension(object, Extension::kReference)) {
    return {message_pack::indexed(object.via.ext, payload.references)};
  }
  throw ProtocolError("an unknown kind of value");
}

}  // namespace

Payload to_payload(const Value& value) {
  Payload payload;
  Encoder(payload).encode(value);
  return payload;
}

Value from_payload(const Payload& payload) {
  if (payload.format != Payload::Format::kMessagePack) {
    throw Error("C++ cannot read this value, which Python had to pickle");
  }
  msgpack::zone zone(message_pack::kZoneBytes);
  return decode(message_pack::unpack(payload, zone), payload);
}

void Value::throw_mismatch(const Value& expected) const {
  constexpr std::array kNames{"nothing",  "a bool",      "an integer", "a real number", "a string",
                              "a tensor", "a reference", "a list",     "a map",         "bytes"};
  static_assert(kNames.size() == std::variant_size_v<decltype(content)>);
  throw Error(
      concat("expected ", kNames[expected.content.index()], ", got ", kNames[content.index()]));
}

namespace detail {

void check_length(const Value::List& list, size_t expected, const char* what) {
  if (list.size() != expected)
    throw Error(concat("expected ", expected, " ", what, ", got ", list.size()));
}

}  // namespace detail
}  // namespace gradwire
