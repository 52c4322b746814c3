#pragma once

#include <c10/core/Device.h>

#include <algorithm>

#include "base/bytes.h"
#include "transport/blob.h"

/// Devices as torch names them, and as messages do.
namespace gradwire {

inline DeviceId id_of(c10::Device device) {
  if (device.is_cpu()) return kHostMemory;
  const int index = std::max<int>(device.index(), 0);
  return static_cast<DeviceId>((static_cast<int>(device.type()) << 8) | index);
}

c10::Device device_of(DeviceId id);

/// Any device that torch can name, whether or not this worker has it.
DeviceId read_device(Reader& in);

/// Whether `device` is the CPU, or an accelerator of this process.
bool exists(c10::Device device);
/// Throws Error unless a tensor can arrive on `device`.
void require(c10::Device device);

}  // namespace gradwire
