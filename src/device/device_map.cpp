#include "device/device_map.h"

#include <ATen/DeviceAccelerator.h>

#include "base/text.h"
#include "device/devices.h"

namespace gradwire {
namespace {

DeviceId parse_device(const std::string& name) {
  c10::Device device = c10::kCPU;
  try {
    device = c10::Device(name);
  } catch (const c10::Error& error) {
    throw Error(
        concat("'", name, "' in a device map is no device: ", error.what_without_backtrace()));
  }
  if (device.is_cpu()) return kHostMemory;
  if (!at::isAccelerator(device.type())) {
    throw Error(concat("'", name, "' in a device map is neither the CPU nor an accelerator"));
  }
  if (!device.has_index()) {
    throw Error(concat("'", name, "' in a device map needs an index, as in '", name, ":0'"));
  }
  return id_of(device);
}

std::string advice(DeviceId device, std::string_view caller, std::string_view callee) {
  const std::string name = concat('"', device_of(device), '"');
  return concat("Before worker '", caller, "' joins, add: options.set_device_map(\"", callee,
                "\", {", name, ": ", name, "}), or {{", name, ", ", name,
                "}} in C++. The first device is the caller's and the second the callee's; either "
                "may be \"cpu\"");
}

}  // namespace

DeviceMap::Missing::Missing(DeviceId device)
    : Error(concat("cannot send a tensor on ", device_of(device))), device_(device) {}

Error DeviceMap::Missing::in_request(std::string_view caller, std::string_view callee) const {
  return Error(concat(what(), " to worker '", callee, "': that device has no map. ",
                      advice(device_, caller, callee)));
}

Error DeviceMap::Missing::in_reply(std::string_view caller, std::string_view callee) const {
  return Error(concat("Response device mapping is not available: ", what(), " back to worker '",
                      caller, "', since a reply takes the inverse of the caller's map. ",
                      advice(device_, caller, callee)));
}

DeviceMap DeviceMap::parse(const Names& names) {
  DeviceMap map;
  for (const auto& [source, target] : names) map.add(parse_device(source), parse_device(target));
  if (map.pairs_.size() > UINT8_MAX) throw Error("a device map has more than 255 devices");
  return map;
}

void DeviceMap::add(DeviceId source, DeviceId target) {
  constexpr std::string_view kRule = "`set_device_map` only supports 1-to-1 mapping, but ";
  for (const auto& [from, to] : pairs_) {
    if (from == source && to == target) return;
    if (from == source) {
      throw Error(concat(kRule, device_of(source), " would go to both ", device_of(to), " and ",
                         device_of(target)));
    }
    if (to == target) {
      throw Error(concat(kRule, device_of(from), " and ", device_of(source), " would both go to ",
                         device_of(target)));
    }
  }
  pairs_.emplace_back(source, target);
}

DeviceId DeviceMap::look_up(DeviceId source) const {
  for (const auto& [from, to] : pairs_) {
    if (from == source) return to;
  }
  if (source != kHostMemory && !keeps_others_) throw Missing(source);
  return source;
}

void DeviceMap::write(Writer& out) const {
  out.put(static_cast<uint8_t>(pairs_.size()));
  for (const auto& [from, to] : pairs_) out.put(from).put(to);
}

DeviceMap DeviceMap::read(Reader& in) {
  DeviceMap map;
  for (auto left = in.get<uint8_t>(); left > 0; --left) {
    const DeviceId source = read_device(in);
    map.pairs_.emplace_back(source, read_device(in));
  }
  return map;
}

DeviceMaps parse_device_maps(
    const std::map<std::string, std::map<std::string, std::string>>& names) {
  DeviceMaps maps;
  for (const auto& [callee, pairs] : names) {
    const DeviceMap& map = maps[callee] = DeviceMap::parse({pairs.begin(), pairs.end()});
    for (const auto& [source, target] : map.pairs()) {
      if (exists(device_of(source))) continue;
      throw Error(concat("the device map for worker '", callee, "' starts from ", device_of(source),
                         ", which this process does not have"));
    }
  }
  return maps;
}

}  // namespace gradwire
