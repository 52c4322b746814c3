#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <optional>
#include <vector>

#include "rpc/autocast.h"

namespace gradwire {

/// A copy of the torch settings that ThreadReset resets, for functions that take turns on one
/// thread. It may hold Python objects, and then takes the GIL.
class ThreadSettings {
 public:
  /// Copies this thread's.
  ThreadSettings();

  /// Gives them to this thread.
  void apply() const;

 private:
  std::function<void()> apply_modes_;
  Autocast autocast_;
  int autocast_blocks_;
  std::vector<c10::Stream> streams_;
  std::optional<c10::Device> device_;
};

}  // namespace gradwire
