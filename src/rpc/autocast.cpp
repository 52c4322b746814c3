#include "rpc/autocast.h"

#include <ATen/autocast_mode.h>

#include "torch_internals/thread_modes.h"

namespace gradwire {
namespace {

/// The order is part of the protocol.
constexpr std::array<c10::DeviceType, Autocast::kDeviceTypes> kAutocastDevices = {
    c10::kCPU, c10::kCUDA, c10::kXPU,  c10::kMPS, c10::kHPU,
    c10::kXLA, c10::kMTIA, c10::kMAIA, c10::kIPU, c10::kPrivateUse1};

bool has_bit(uint16_t bits, size_t index) {
  return ((bits >> index) & 1) != 0;
}

}  // namespace

Autocast Autocast::current() {
  return is_autocast_off() ? Autocast() : current_in_full();
}

Autocast Autocast::current_in_full() {
  Autocast settings{.cache_enabled = at::autocast::is_autocast_cache_enabled()};
  const bool any = !is_autocast_off();
  for (size_t i = 0; i < kDeviceTypes; ++i) {
    if (any && at::autocast::is_autocast_enabled(kAutocastDevices[i])) settings.enabled |= 1 << i;
    settings.dtypes[i] = at::autocast::get_autocast_dtype(kAutocastDevices[i]);
  }
  return settings;
}

void Autocast::restore_in_full() const {
  const bool any = enabled != 0 || !is_autocast_off();
  for (size_t i = 0; i < kDeviceTypes; ++i) {
    if (any) at::autocast::set_autocast_enabled(kAutocastDevices[i], has_bit(enabled, i));
    at::autocast::set_autocast_dtype(kAutocastDevices[i], dtypes[i]);
  }
  at::autocast::set_autocast_cache_enabled(cache_enabled);
}

void Autocast::write(Writer& out) const {
  out.put(enabled);
  if (enabled == 0) return;
  for (size_t i = 0; i < kDeviceTypes; ++i) {
    if (has_bit(enabled, i)) out.put(dtypes[i]);
  }
}

Autocast Autocast::read(Reader& in) {
  Autocast settings{.enabled = in.get<uint16_t>()};
  if (settings.enabled == 0) return settings;
  if ((settings.enabled >> kDeviceTypes) != 0) throw ProtocolError("autocast on an unknown device");
  for (size_t i = 0; i < kDeviceTypes; ++i) {
    if (has_bit(settings.enabled, i)) settings.dtypes[i] = in.get_enum(c10::ScalarType::Undefined);
  }
  return settings;
}

AutocastGuard::AutocastGuard(const Autocast& settings) {
  if (settings.enabled == 0 && is_autocast_off()) return;
  Autocast wanted = before_.emplace(Autocast::current_in_full());
  wanted.enabled = settings.enabled;
  if (settings.enabled != 0) wanted.cache_enabled = false;
  for (size_t i = 0; i < Autocast::kDeviceTypes; ++i) {
    if (has_bit(settings.enabled, i)) wanted.dtypes[i] = settings.dtypes[i];
  }
  wanted.restore_in_full();
}

AutocastGuard::~AutocastGuard() {
  if (before_) before_->restore_in_full();
}

int open_autocast_blocks() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

void set_open_autocast_blocks(int count) {
  int open = open_autocast_blocks();
  while (open > count) open = at::autocast::decrement_nesting();
  while (open < count) open = at::autocast::increment_nesting();
}

void close_autocast_blocks() {
  if (open_autocast_blocks() == 0 && is_autocast_off()) return;
  set_open_autocast_blocks(0);
  at::autocast::clear_cache();
}

}  // namespace gradwire
