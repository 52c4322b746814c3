#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "base/environment.h"

namespace gradwire {

/// A guard that logs an error on destruction if no caller retrieved it. Any thread may destroy it.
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

  /// A caller has the error, or will report it. May come before `hold`.
  void mark_observed() { observed_ = true; }

 private:
  void log();

  std::shared_ptr<const Environment> env_;
  std::string message_;
  std::atomic<bool> observed_ = false;
};

}  // namespace gradwire
