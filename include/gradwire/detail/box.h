#pragma once

#include <functional>
#include <memory>
#include <string>
#include <typeinfo>

#include "gradwire/value.h"

/// Type erasure between the templates and the library. Not part of the API.
namespace gradwire::detail {

/// An object of any type.
class GRADWIRE_API Box {
 public:
  Box() = default;

  template <class T>
  static Box of(T item) {
    Box box;
    box.item_ = std::make_shared<T>(std::move(item));
    box.type_ = &typeid(T);
    if constexpr (Sendable<T>) {
      box.encode_ = [](const void* held) { return to_value(*static_cast<const T*>(held)); };
    }
    return box;
  }

  /// The result of `function`, which may be void.
  template <class Function>
  static Box result_of(Function&& function) {
    if constexpr (std::is_void_v<std::invoke_result_t<Function>>) {
      std::forward<Function>(function)();
      return of(Value());
    } else {
      return of(std::forward<Function>(function)());
    }
  }

  bool holds(const std::type_info& type) const { return *type_ == type; }

  /// These throw Error where the type does not allow it.
  Value encode() const;

  template <class T>
  T& in_place() const {
    check_type(typeid(T));
    return *static_cast<T*>(item_.get());
  }

  template <class T>
  T copy() const {
    if constexpr (std::is_void_v<T>) {
      return;
    } else if constexpr (Sendable<T>) {
      if (*type_ == typeid(T)) return in_place<T>();
      return from_value<T>(*type_ == typeid(Value) ? in_place<Value>() : encode());
    } else {
      return in_place<T>();
    }
  }

 private:
  void check_type(const std::type_info& expected) const;

  std::shared_ptr<void> item_;
  const std::type_info* type_ = &typeid(void);
  Value (*encode_)(const void*) = nullptr;
};

using Function = std::function<Box(const Value::List&)>;

template <class T>
T argument(const Value::List& arguments, size_t index) {
  try {
    return from_value<T>(arguments[index]);
  } catch (const Error& error) {
    throw Error("argument " + std::to_string(index + 1) + ": " + error.what());
  }
}

template <class Result, class... Parameters>
Function erase_types(std::function<Result(Parameters...)> function) {
  return [function = std::move(function)](const Value::List& arguments) {
    check_length(arguments, sizeof...(Parameters), "arguments");
    auto typed = [&]<size_t... Index>(std::index_sequence<Index...>) {
      return std::tuple<std::decay_t<Parameters>...>{
          argument<std::decay_t<Parameters>>(arguments, Index)...};
    }
    (std::index_sequence_for<Parameters...>());
    return Box::result_of([&] {
      return std::apply([&](auto&... each) { return function(std::forward<Parameters>(each)...); },
                        typed);
    });
  };
}

}  // namespace gradwire::detail
