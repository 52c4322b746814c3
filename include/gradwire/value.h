#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "gradwire/error.h"

namespace gradwire {

class Reference;

/// Python's `bytes`. A std::string is its `str`, and so must be UTF-8 for Python to read it.
struct Bytes {
  std::string data;

  bool operator==(const Bytes&) const = default;
};

/// Whatever can travel. Use it to write a Codec, or as a parameter that takes anything.
struct GRADWIRE_API Value {
  using List = std::vector<Value>;
  /// Keys and values in turn.
  struct Map {
    List items;
  };

  std::variant<std::monostate, bool, int64_t, double, std::string, at::Tensor,
               std::shared_ptr<Reference>, List, Map, Bytes>
      content;
  /// Whether Python sees a List as a tuple.
  bool is_tuple = false;

  /// Throws an Error that says what it holds instead.
  template <class T>
  const T& as() const {
    if (const T* held = std::get_if<T>(&content)) return *held;
    throw_mismatch(Value{T()});
  }

 private:
  [[noreturn]] void throw_mismatch(const Value& expected) const;
};

/// Specialise this to send a type of your own, with `static Value encode(const T&)` and
/// `static T decode(const Value&)`. Tensors in the Value carry gradients like any others.
template <class T>
struct Codec;

template <class T>
concept Sendable = requires(const T& item) {
  Codec<T>::encode(item);
};

template <class T>
Value to_value(const T& item) {
  if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    return {std::string(item)};
  } else {
    static_assert(Sendable<T>, "specialise gradwire::Codec to send this type");
    return Codec<T>::encode(item);
  }
}

template <class T>
T from_value(const Value& value) {
  static_assert(Sendable<T>, "specialise gradwire::Codec to receive this type");
  return Codec<T>::decode(value);
}

template <>
struct Codec<Value> {
  static Value encode(const Value& value) { return value; }
  static Value decode(const Value& value) { return value; }
};

template <class T>
requires std::same_as<T, bool> || std::same_as<T, Bytes> || std::same_as<T, at::Tensor>
struct Codec<T> {
  static Value encode(const T& item) { return {item}; }
  static T decode(const Value& value) { return value.as<T>(); }
};

template <>
struct Codec<std::string> {
  static Value encode(const std::string& text) { return {text}; }
  static std::string decode(const Value& value) {
    const auto* bytes = std::get_if<Bytes>(&value.content);
    return bytes != nullptr ? bytes->data : value.as<std::string>();
  }
};

template <class T>
requires std::integral<T> &&(!std::same_as<T, bool>)struct Codec<T> {
  static Value encode(T number) { return {fitted<int64_t>(number)}; }
  static T decode(const Value& value) { return fitted<T>(value.as<int64_t>()); }

 private:
  template <class To, class From>
  static To fitted(From number) {
    const auto converted = static_cast<To>(number);
    if (std::cmp_equal(+converted, +number)) return converted;
    throw Error("the integer " + std::to_string(number) + " is out of range");
  }
};

template <std::floating_point T>
struct Codec<T> {
  static Value encode(T number) { return {static_cast<double>(number)}; }
  static T decode(const Value& value) {
    const auto* whole = std::get_if<int64_t>(&value.content);
    return whole != nullptr ? static_cast<T>(*whole) : static_cast<T>(value.as<double>());
  }
};

template <Sendable T>
struct Codec<std::optional<T>> {
  static Value encode(const std::optional<T>& item) { return item ? to_value(*item) : Value(); }
  static std::optional<T> decode(const Value& value) {
    if (std::holds_alternative<std::monostate>(value.content)) return std::nullopt;
    return from_value<T>(value);
  }
};

template <Sendable T>
struct Codec<std::vector<T>> {
  static Value encode(const std::vector<T>& items) {
    Value::List list;
    list.reserve(items.size());
    for (const T& item : items) list.push_back(to_value(item));
    return {std::move(list)};
  }
  static std::vector<T> decode(const Value& value) {
    std::vector<T> items;
    for (const Value& item : value.as<Value::List>()) items.push_back(from_value<T>(item));
    return items;
  }
};

namespace detail {

GRADWIRE_API void check_length(const Value::List& list, size_t expected, const char* what);

template <class Tuple, class... Items>
struct TupleCodec {
  static Value encode(const Tuple& tuple) {
    return std::apply(
        [](const auto&... items) {
          return Value{Value::List{to_value(items)...}, true};
        },
        tuple);
  }
  static Tuple decode(const Value& value) {
    const auto& list = value.as<Value::List>();
    check_length(list, sizeof...(Items), "items");
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return Tuple{from_value<Items>(list[Index])...};
    }
    (std::index_sequence_for<Items...>());
  }
};

template <class Map>
struct MapCodec {
  static Value encode(const Map& map) {
    Value::List items;
    for (const auto& [key, item] : map) items.insert(items.end(), {to_value(key), to_value(item)});
    return {Value::Map{std::move(items)}};
  }
  static Map decode(const Value& value) {
    const Value::List& items = value.as<Value::Map>().items;
    Map map;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      map.emplace(from_value<typename Map::key_type>(items[i]),
                  from_value<typename Map::mapped_type>(items[i + 1]));
    }
    return map;
  }
};

}  // namespace detail

template <Sendable... Items>
struct Codec<std::tuple<Items...>> : detail::TupleCodec<std::tuple<Items...>, Items...> {};

template <Sendable First, Sendable Second>
struct Codec<std::pair<First, Second>>
    : detail::TupleCodec<std::pair<First, Second>, First, Second> {};

template <Sendable Key, Sendable Item>
struct Codec<std::map<Key, Item>> : detail::MapCodec<std::map<Key, Item>> {};

template <Sendable Key, Sendable Item>
struct Codec<std::unordered_map<Key, Item>> : detail::MapCodec<std::unordered_map<Key, Item>> {};

}  // namespace gradwire
