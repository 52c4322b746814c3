#pragma once

#include <cstdint>
#include <string>

#include "base/clock.h"
#include "base/ids.h"

namespace gradwire {

/// A call that is under way, as one of its two ends sees it.
struct CallState {
  enum class Stage : uint8_t { kHeldBack, kSent, kQueued, kRunning };

  /// The other end.
  PeerId peer = 0;
  /// Among its caller's calls.
  uint64_t number = 0;
  std::string function;
  TimePoint since;
  Stage stage = Stage::kSent;
  /// It has timed out, or failed in another way, and its callee has yet to answer.
  bool abandoned = false;
};

}  // namespace gradwire
