#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "base/environment.h"

namespace gradwire {

/// Sits beside an error that waits to be read, and logs it if it is dropped unread: only then is it
/// certain that nobody will. Any thread may drop it.
class UnobservedError {
 public:
  UnobservedError() = default;
  UnobservedError(const UnobservedError&) = delete;
  UnobservedError& operator=(const UnobservedError&) = delete;
  ~UnobservedError() {
    if (env_ && !observed_) log();
  }

  /// `what` has failed with `error`. Call it at most once.
  void hold(const Environment& env, std::string_view what, std::string_view error);

  /// Somebody has the error, or has taken on the duty to report it. May come before `hold`.
  void mark_observed() { observed_ = true; }

 private:
  void log();

  std::shared_ptr<const Environment> env_;
  std::string message_;
  std::atomic<bool> observed_ = false;
};

}  // namespace gradwire
