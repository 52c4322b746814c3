#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "transport/blob.h"

namespace gradwire {

/// A one-to-one map from a sender's devices to those of the receiver on which their tensors arrive.
class DeviceMap {
 public:
  using Names = std::vector<std::pair<std::string, std::string>>;

  /// Thrown for an accelerator that is not in the map. Whoever knows the workers explains it.
  class Missing : public Error {
   public:
    explicit Missing(DeviceId device);

    /// For a tensor that goes from `caller` to `callee`, or back in a reply.
    Error in_request(std::string_view caller, std::string_view callee) const;
    Error in_reply(std::string_view caller, std::string_view callee) const;

   private:
    DeviceId device_;
  };

  DeviceMap() = default;
  DeviceMap(DeviceId source, DeviceId target) : pairs_{{source, target}} {}

  /// From names such as "cuda:0" and "cpu". Throws Error for a bad name or a conflict.
  static DeviceMap parse(const Names& names);

  bool empty() const { return pairs_.empty(); }
  const std::vector<std::pair<DeviceId, DeviceId>>& pairs() const { return pairs_; }

  /// A CPU that is not in the map goes to the CPU. Throws Missing.
  DeviceId target_of(DeviceId source) const {
    return source == kHostMemory && empty() ? kHostMemory : look_up(source);
  }

  DeviceMap inverse() const {
    DeviceMap inverted = *this;
    for (auto& [from, to] : inverted.pairs_) std::swap(from, to);
    return inverted;
  }

  /// For a worker's calls to itself: every device that is not in the map goes to itself.
  void keep_others() { keeps_others_ = true; }

  void write(Writer& out) const;
  static DeviceMap read(Reader& in);

 private:
  DeviceId look_up(DeviceId source) const;
  void add(DeviceId source, DeviceId target);

  std::vector<std::pair<DeviceId, DeviceId>> pairs_;
  bool keeps_others_ = false;
};

/// By the name of the callee.
using DeviceMaps = std::map<std::string, DeviceMap, std::less<>>;

/// Also throws if this process lacks one of the sources.
DeviceMaps parse_device_maps(
    const std::map<std::string, std::map<std::string, std::string>>& names);

}  // namespace gradwire
