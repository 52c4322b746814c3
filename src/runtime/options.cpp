#include "gradwire/options.h"

#include "device/device_map.h"

namespace gradwire {

void Options::set_device_map(const std::string& to, const std::map<std::string, std::string>& map) {
  DeviceMap::Names all;
  if (const auto known = device_maps.find(to); known != device_maps.end()) {
    all.assign(known->second.begin(), known->second.end());
  }
  all.insert(all.end(), map.begin(), map.end());
  DeviceMap::parse(all);
  device_maps[to].insert(map.begin(), map.end());
}

}  // namespace gradwire
