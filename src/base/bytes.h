#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "gradwire/error.h"

namespace gradwire {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

/// The error for bytes from a peer that break the protocol.
class ProtocolError : public Error {
 public:
  explicit ProtocolError(const std::string& what) : Error("malformed message: " + what) {}
};

template <class T>
concept Fixed = std::is_integral_v<T> || std::is_floating_point_v<T> || std::is_enum_v<T>;

/// An encoder of fixed-width numbers, and of strings and lists with a 32-bit length.
class Writer {
 public:
  Writer() { bytes_.reserve(kUsualSize); }

  template <Fixed T>
  Writer& put(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Writer& put(std::string_view text) {
    put_count(text.size());
    bytes_.append(text);
    return *this;
  }
  template <Fixed T>
  Writer& put(const std::vector<T>& list) {
    put_count(list.size());
    for (const T item : list) put(item);
    return *this;
  }
  Writer& put_count(size_t count) {
    if (count > UINT32_MAX) throw Error("a part of the message is longer than 4 GiB");
    return put(static_cast<uint32_t>(count));
  }

  /// Writes what `fill` appends as one string.
  template <class Fill>
  void put_section(const Fill& fill) {
    put_count(0);
    const size_t start = bytes_.size();
    fill();
    const auto size = static_cast<uint32_t>(bytes_.size() - start);
    std::memcpy(&bytes_[start - sizeof size], &size, sizeof size);
  }

  std::string_view view() const { return bytes_; }
  std::string take() { return std::move(bytes_); }

 private:
  static constexpr size_t kUsualSize = 256;
  std::string bytes_;
};

/// The decoder for Writer. Throws ProtocolError rather than read or allocate past its input.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <Fixed T>
  T get() {
    if constexpr (std::is_same_v<T, bool>) {
      return get<uint8_t>() != 0;
    } else {
      T value;
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
      return value;
    }
  }
  /// An enumerator no greater than `last`.
  template <class Enum>
  Enum get_enum(Enum last) {
    using Number = std::make_unsigned_t<std::underlying_type_t<Enum>>;
    const auto number = get<Number>();
    if (number > static_cast<Number>(last)) throw ProtocolError("unknown kind");
    return static_cast<Enum>(number);
  }
  std::string_view get_text() { return take(get<uint32_t>()); }

  /// The length of a list whose items take at least `item_bytes` each.
  size_t get_count(size_t item_bytes) {
    const size_t count = get<uint32_t>();
    if (count > rest_.size() / item_bytes) throw ProtocolError("a list is longer than its message");
    return count;
  }
  template <Fixed T>
  std::vector<T> get_list() {
    std::vector<T> list(get_count(sizeof(T)));
    for (T& item : list) item = get<T>();
    return list;
  }

  bool at_end() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(size_t size) {
    if (size > rest_.size()) throw ProtocolError("it ends early");
    const std::string_view part = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return part;
  }

  std::string_view rest_;
};

}  // namespace gradwire
