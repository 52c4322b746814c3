#pragma once

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "gradwire/detail/box.h"
#include "gradwire/options.h"

namespace gradwire {
namespace detail {

class GRADWIRE_API FutureState {
 public:
  virtual ~FutureState() = default;
  virtual bool ready() = 0;
  virtual Box get() = 0;
  virtual std::shared_ptr<FutureState> then(std::function<Box()> callback) = 0;
  /// Puts the name of the call before an error in reading its result.
  [[noreturn]] virtual void explain(const Error& error) = 0;
};

}  // namespace detail

/// A result that comes later. Copies refer to the same result. Thread-safe, and valid after its
/// worker is gone.
template <class T>
class Future {
 public:
  explicit Future(std::shared_ptr<detail::FutureState> state) : state_(std::move(state)) {}

  bool ready() const { return state_->ready(); }

  /// Waits, as long as the call's timeout allows, and may be called again.
  /// Throws RemoteError, CallTimeout or WorkerLost, and Error if the result is not a T.
  T get() const {
    const detail::Box result = state_->get();
    try {
      return result.template copy<T>();
    } catch (const Error& error) {
      state_->explain(error);
      throw;
    }
  }

  /// Runs `callback(*this)` on a pool thread once this is ready, in the present autograd context
  /// and autocast settings.
  /// The new future has its result, or what it throws.
  template <class Callback>
  auto then(Callback callback) const {
    using Result = std::invoke_result_t<Callback, Future>;
    return Future<Result>(state_->then([callback = std::move(callback), self = *this]() mutable {
      return detail::Box::result_of([&] { return callback(self); });
    }));
  }

 private:
  std::shared_ptr<detail::FutureState> state_;
};

}  // namespace gradwire
