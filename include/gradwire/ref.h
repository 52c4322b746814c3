#pragma once

#include <memory>
#include <optional>
#include <string>

#include "gradwire/future.h"

namespace gradwire {
namespace detail {

GRADWIRE_API const std::string& owner_name(const Reference& reference);
GRADWIRE_API bool is_owner(const Reference& reference);
GRADWIRE_API Box local_value(const Reference& reference);
GRADWIRE_API std::shared_ptr<FutureState> fetch(const std::shared_ptr<Reference>& reference,
                                                std::optional<Timeout> timeout);

}  // namespace detail

/// A reference to a T on some worker, its owner. It can be sent to any worker, also before the
/// value exists, and the value is freed with its last reference anywhere. Thread-safe.
template <class T>
class Ref {
 public:
  explicit Ref(std::shared_ptr<Reference> reference) : reference_(std::move(reference)) {}

  const std::string& owner() const { return detail::owner_name(*reference_); }
  bool is_owner() const { return detail::is_owner(*reference_); }

  /// On the owner: the value itself, valid while this reference lives. Waits until it exists, and
  /// throws what its creation threw.
  T& local_value() const { return detail::local_value(*reference_).template in_place<T>(); }

  /// A copy of the value. Inside an autograd context, gradients flow back to the owner's tensors.
  T to_here(std::optional<Timeout> timeout = std::nullopt) const { return fetch(timeout).get(); }
  Future<T> fetch(std::optional<Timeout> timeout = std::nullopt) const {
    return Future<T>(detail::fetch(reference_, timeout));
  }

 private:
  friend struct Codec<Ref>;

  std::shared_ptr<Reference> reference_;
};

template <class T>
struct Codec<Ref<T>> {
  static Value encode(const Ref<T>& ref) { return {ref.reference_}; }
  static Ref<T> decode(const Value& value) {
    return Ref<T>(value.as<std::shared_ptr<Reference>>());
  }
};

}  // namespace gradwire
