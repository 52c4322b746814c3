#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

#include "base/bytes.h"

namespace gradwire {

/// A thread's autocast settings, as a value that can travel with a call.
struct Autocast {
  static constexpr size_t kDeviceTypes = 10;

  /// Bit `i` is set if autocast is on for the `i`th type of device, with `dtypes[i]`.
  uint16_t enabled = 0;
  bool cache_enabled = true;
  std::array<c10::ScalarType, kDeviceTypes> dtypes = {};

  static Autocast current();
  /// Also with the dtypes of the devices for which autocast is off.
  static Autocast current_in_full();
  /// Sets all that `current_in_full` reads.
  void restore_in_full() const;

  void write(Writer& out) const;
  static Autocast read(Reader& in);
};

/// Applies autocast settings to this thread, as `torch.autocast` does, until it is destroyed.
/// Unlike that, it also keeps autocast on for a device that this worker lacks, for further calls.
class AutocastGuard {
 public:
  explicit AutocastGuard(const Autocast& settings);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  /// Empty if autocast was off and stays off.
  std::optional<Autocast> before_;
};

/// Leaves every autocast block that is still open on this thread, and drops its cached casts.
void close_autocast_blocks();

}  // namespace gradwire
