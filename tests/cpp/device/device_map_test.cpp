#include "device/device_map.h"

#include "device/devices.h"
#include "gradwire/options.h"
#include "support/checks.h"

namespace gradwire::test {
namespace {

DeviceId id(const std::string& name) {
  return id_of(c10::Device(name));
}

TEST(DeviceMap, SurvivesTheWireAndInverts) {
  Writer out;
  DeviceMap::parse({{"cuda:0", "cuda:3"}, {"cuda:1", "cpu"}}).write(out);
  Reader in(out.view());
  const DeviceMap map = DeviceMap::read(in);
  EXPECT_EQ(map.target_of(id("cuda:0")), id("cuda:3"));
  EXPECT_EQ(map.target_of(kHostMemory), kHostMemory);
  EXPECT_EQ(map.inverse().target_of(kHostMemory), id("cuda:1"));
  EXPECT_THROW(map.target_of(id("cuda:3")), DeviceMap::Missing);
}

TEST(DeviceMap, RefusesDevicesThatTorchCannotName) {
  for (const DeviceId bad : {DeviceId{0x0001}, DeviceId{0x0180}, DeviceId{0xFF00}}) {
    Writer out;
    out.put(uint8_t{1}).put(kHostMemory).put(bad);
    Reader in(out.view());
    EXPECT_THROW(DeviceMap::read(in), ProtocolError) << bad;
  }
}

TEST(DeviceMap, GrowsInTheOptionsButStaysOneToOne) {
  Options options;
  options.set_device_map("b", {{"cuda:0", "cuda:1"}});
  options.set_device_map("b", {{"cuda:0", "cuda:1"}, {"cuda:1", "cpu"}});
  EXPECT_THROW(options.set_device_map("b", {{"cuda:0", "cuda:2"}}), Error);
  EXPECT_THROW(options.set_device_map("b", {{"cuda:2", "cpu"}}), Error);
  EXPECT_THROW(options.set_device_map("c", {{"cuda", "cpu"}}), Error);
  const decltype(options.device_maps) expected{{"b", {{"cuda:0", "cuda:1"}, {"cuda:1", "cpu"}}}};
  EXPECT_EQ(options.device_maps, expected);
}

}  // namespace
}  // namespace gradwire::test
