#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <exception>
#include <functional>
#include <string_view>
#include <thread>
#include <typeinfo>

#include "base/event.h"

namespace gradwire::test {

/// Only a test that fails waits this long.
inline constexpr std::chrono::seconds kWaitLimit(60);

inline bool happens(Event& event) {
  return event.sleep_until(Clock::now() + kWaitLimit);
}

/// For what has no event to wait on.
inline bool eventually(const std::function<bool()>& condition) {
  const TimePoint deadline = Clock::now() + kWaitLimit;
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

/// Whether `action` throws an `Expected` with `part` in its message.
template <class Expected>
testing::AssertionResult throws(std::string_view part, const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    const bool says_it = std::string_view(error.what()).find(part) != std::string_view::npos;
    if (says_it && dynamic_cast<const Expected*>(&error) != nullptr) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << "it threw " << typeid(error).name() << ": " << error.what();
  }
  return testing::AssertionFailure() << "it threw nothing";
}

}  // namespace gradwire::test
