#include "torch_internals/accelerators.h"

#include "support/accelerator.h"

namespace gradwire::test {
namespace {

using TorchAccelerators = AcceleratorTest;

TEST_F(TorchAccelerators, AnAcceleratorWithATensorIsInUse) {
  EXPECT_TRUE(late(values).cpu().equal(values));
  EXPECT_EQ(accelerator_in_use(), first.type());
  EXPECT_EQ(device_count(first.type()), 2);
}

TEST_F(TorchAccelerators, SelectingAStreamLeavesTheCurrentDeviceAlone) {
  const c10::StreamGuard restore(current_stream(first));
  const c10::DeviceGuard on_second(second);
  const c10::Stream side = new_high_priority_stream(first);
  select_stream(side);
  EXPECT_EQ(current_stream(first), side);
  EXPECT_EQ(values.to(first.type()).device(), second);
  select_device(first);
  EXPECT_EQ(values.to(first.type()).device(), first);
}

}  // namespace
}  // namespace gradwire::test
