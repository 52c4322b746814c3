#include "device/devices.h"

#include <ATen/DeviceAccelerator.h>

#include "base/text.h"
#include "torch_internals/accelerators.h"

namespace gradwire {

c10::Device device_of(DeviceId id) {
  if (id == kHostMemory) return c10::kCPU;
  const int type = id >> 8;
  const int index = id & 0xFF;
  if (type == 0 || type >= c10::COMPILE_TIME_MAX_DEVICE_TYPES || index > INT8_MAX) {
    throw ProtocolError("an impossible device");
  }
  return {static_cast<c10::DeviceType>(type), static_cast<c10::DeviceIndex>(index)};
}

DeviceId read_device(Reader& in) {
  return id_of(device_of(in.get<DeviceId>()));
}

bool exists(c10::Device device) {
  const c10::DeviceType type = device.type();
  return device.is_cpu() ||
         (at::isAccelerator(type) && std::max<int>(device.index(), 0) < device_count(type));
}

void require(c10::Device device) {
  if (exists(device)) return;
  throw Error(concat("a device map puts a tensor on ", device,
                     ", which the worker that receives it does not have"));
}

}  // namespace gradwire
