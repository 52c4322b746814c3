#pragma once

#include <exception>
#include <functional>
#include <string>

#include "base/clock.h"
#include "base/failure.h"

namespace gradwire {

/// The interface to the language that embeds the core. The default methods serve C++.
/// No method is called on the I/O thread or under a lock.
class Embedder {
 public:
  virtual ~Embedder() = default;

  /// Wraps the whole life of a pool thread.
  virtual void run_thread(const std::function<void()>& body) { body(); }

  /// Called now and then during a long wait. Throws to end it.
  virtual void check_interrupt() {}

  /// Fills `message` and `exception` from something that user code threw.
  virtual Failure describe(const std::exception_ptr& error);

  /// Throws `failure` in the form that survives the way through torch's autograd engine.
  [[noreturn]] virtual void raise(const Failure& failure) { failure.raise(); }

  /// How long a stopping worker waits for functions that are still running. Zero means until they
  /// end, as C++ needs, where they may use the worker and whatever they captured.
  virtual Duration running_function_timeout() { return Duration::zero(); }

  /// Environment::log calls these two on behalf of any thread. They must not throw.
  virtual void warn(const std::string& message);
  virtual void inform(const std::string& /*message*/) {}
};

}  // namespace gradwire
