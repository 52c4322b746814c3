#include "device/staging.h"

#include <cstring>

#include "device/copier.h"
#include "device/devices.h"
#include "support/accelerator.h"

namespace gradwire::test {
namespace {

class Staging : public AcceleratorTest {
 protected:
  at::Tensor place(Blob blob, c10::Device device) const {
    return place_on_device(std::move(blob), device, at::kFloat, values.sizes(), values.strides());
  }
};

TEST_F(Staging, FetchesTheNextPieceWhileOneIsBeingSent) {
  const at::Tensor expected = at::arange(int64_t{2 * Copier::kBufferBytes / 4}, at::kInt);
  const at::Tensor tensor = expected.to(first);
  std::string all;
  DeviceSource(tensor, tensor.nbytes(), kHostMemory).read([&](std::string_view piece) {
    all += piece;
    const c10::StreamGuard behind_the_copies_so_far(Copier::of(first).downloads);
    tensor.zero_();
  });
  EXPECT_TRUE(all == std::string_view(static_cast<char*>(expected.data_ptr()), expected.nbytes()));
}

TEST_F(Staging, ASnapshotIsFinishedAndStaysAsItWas) {
  if (!is_simulated()) GTEST_SKIP() << "the host cannot read a real device's memory";
  const at::Tensor tensor = values.to(first);
  const Blob snapshot = DeviceSource(tensor, tensor.nbytes(), kHostMemory).snapshot();
  EXPECT_EQ(tensor.zero_().sum().item<float>(), 0);
  EXPECT_EQ(snapshot.device(), id_of(first));
  EXPECT_EQ(std::memcmp(snapshot.data(), values.data_ptr(), values.nbytes()), 0);
}

TEST_F(Staging, ALinkMayWriteStraightIntoFreshDeviceMemory) {
  if (!is_simulated()) GTEST_SKIP() << "the host cannot write a real device's memory";
  const c10::Stream uploads = Copier::of(second).uploads;
  {
    const c10::StreamGuard a_users_stream_too(uploads);
    values.to(second).zero_();
  }
  Blob blob = allocate_on_device(id_of(second), values.nbytes());
  const char* address = blob.data();
  std::memcpy(blob.data(), values.data_ptr(), values.nbytes());
  uploads.synchronize();
  const at::Tensor placed = place(std::move(blob), second);
  EXPECT_EQ(placed.data_ptr(), address);
  EXPECT_TRUE(placed.cpu().equal(values));
}

TEST_F(Staging, RefusesBytesThatAreOnAnotherDevice) {
  if (first == second) GTEST_SKIP() << "needs two devices";
  EXPECT_THROW(place(allocate_on_device(id_of(first), values.nbytes()), second), ProtocolError);
}

}  // namespace
}  // namespace gradwire::test
