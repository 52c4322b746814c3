#pragma once

#include <array>
#include <cstdint>

#include "base/bytes.h"

namespace gradwire {

/// The settings of torch that CPU kernels read, and that therefore travel with an operator.
class KernelSettings {
 public:
  static KernelSettings current();

  void write(Writer& out) const;
  static KernelSettings read(Reader& in);

 private:
  friend class KernelSettingsGuard;

  static constexpr size_t kCount = 8;
  std::array<uint8_t, kCount> values_{};
};

/// A guard that applies settings, and restores those that it changed. Most belong to the process.
class KernelSettingsGuard {
 public:
  explicit KernelSettingsGuard(const KernelSettings& wanted);
  KernelSettingsGuard(const KernelSettingsGuard&) = delete;
  KernelSettingsGuard& operator=(const KernelSettingsGuard&) = delete;
  ~KernelSettingsGuard();

 private:
  const KernelSettings before_ = KernelSettings::current();
  const KernelSettings wanted_;
};

}  // namespace gradwire
