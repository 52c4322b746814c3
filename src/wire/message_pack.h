#pragma once

#include <c10/util/flat_hash_map.h>

#include <bit>
#include <cstdint>
#include <msgpack/object.hpp>
#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>
#include <string>

#include "base/bytes.h"
#include "base/limits.h"
#include "torch_internals/identity.h"
#include "wire/payload.h"

/// Payload::Format::kMessagePack, the values that every language can read.
namespace gradwire::message_pack {

/// Our extension types. The first two hold a 32-bit index into the payload's lists.
enum class Extension : int8_t {
  kTensor,
  kReference,
  /// No data. As the first item of an array, it marks the rest as a Python tuple.
  kTuple,
};

/// Small enough for malloc's fast path.
inline constexpr size_t kZoneBytes = 512;

/// A MessagePack writer that appends to a payload.
class Packer {
 public:
  explicit Packer(Payload& payload) : payload_(payload), sink_{payload.bytes} {}

  auto* operator->() { return &packer_; }

  void pack_text(std::string_view text) {
    packer_.pack_str(checked(text.size())).pack_str_body(text.data(), checked(text.size()));
  }
  void pack_bytes(std::string_view bytes) {
    packer_.pack_bin(checked(bytes.size())).pack_bin_body(bytes.data(), checked(bytes.size()));
  }
  /// A tensor that is packed twice travels once.
  void pack_tensor(const at::Tensor& tensor) {
    std::vector<at::Tensor>& tensors = payload_.tensors;
    const auto [entry, added] = tensor_indices_.emplace(identity_of(tensor), tensors.size());
    if (added) tensors.push_back(tensor);
    pack_index(Extension::kTensor, entry->second);
  }
  void pack_reference(std::shared_ptr<Reference> reference) {
    pack_index(Extension::kReference, payload_.references.size());
    payload_.references.push_back(std::move(reference));
  }
  /// Always as a float. The library would turn 2.0 into the integer 2.
  void pack_real(double number) {
    const auto big_endian = __builtin_bswap64(std::bit_cast<uint64_t>(number));
    sink_.bytes.append(1, '\xcb').append(reinterpret_cast<const char*>(&big_endian), 8);
  }

  static uint32_t checked(size_t size) {
    if (size > UINT32_MAX) throw Error("cannot send a string or a list of more than 4 GiB");
    return static_cast<uint32_t>(size);
  }

 private:
  struct Sink {
    std::string& bytes;
    void write(const char* data, size_t size) { bytes.append(data, size); }
  };

  void pack_index(Extension type, size_t index) {
    const uint32_t number = checked(index);
    packer_.pack_ext(sizeof number, static_cast<int8_t>(type))
        .pack_ext_body(reinterpret_cast<const char*>(&number), sizeof number);
  }

  Payload& payload_;
  ska::flat_hash_map<const void*, size_t> tensor_indices_;
  Sink sink_;
  msgpack::packer<Sink> packer_{sink_};
};

/// Parses under limits. The result points into `payload`. Throws ProtocolError.
msgpack::object unpack(const Payload& payload, msgpack::zone& zone);

/// The item of `list` that an extension names. Throws ProtocolError.
template <class T>
const T& indexed(const msgpack::object_ext& extension, const std::vector<T>& list) {
  const auto index = Reader({extension.data(), extension.size}).get<uint32_t>();
  if (index >= list.size()) throw ProtocolError("a value names a part that is not there");
  return list[index];
}

inline bool is_extension(const msgpack::object& object, Extension type) {
  return object.type == msgpack::type::EXT && object.via.ext.type() == static_cast<int8_t>(type);
}

}  // namespace gradwire::message_pack
