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
  /// Only `current_in_full` and `restore_in_full` use this. It is not sent.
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

/// A guard that applies autocast settings to this thread. Unlike `torch.autocast`, it keeps
/// autocast on for a device that this worker lacks, for nested calls, and it turns the cache of
/// casts off. That cache is one for the whole process: a call would get the weight that a
/// concurrent call cast, before a step or to another dtype.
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

/// This thread's count of open `torch.autocast` blocks. It is negative once a generator leaves, in
/// a later call, a block that it entered in an earlier one.
int open_autocast_blocks();
void set_open_autocast_blocks(int count);

/// Sets that count to zero, and drops the casts that the blocks cached.
void close_autocast_blocks();

}  // namespace gradwire
