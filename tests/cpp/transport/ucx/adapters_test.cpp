#include "transport/ucx/adapters.h"

#include <gtest/gtest.h>

namespace gradwire::test {
namespace {

TEST(UcxAdapters, OfALoopbackAddressAreLoopbackAlone) {
  for (const char* host : {"127.0.0.1", "127.0.0.2", "::1"}) {
    EXPECT_EQ(ucx::Adapters::of(host).list(), "lo");
  }
}

TEST(UcxAdapters, CanBeNarrowedButNotWidenedByTheUser) {
  const ucx::Adapters all{"eth0", {"mlx5_0:1", "mlx5_1:1"}};
  EXPECT_EQ(all.among("all").list(), "eth0,mlx5_0:1,mlx5_1:1");
  EXPECT_EQ(all.among("mlx5_1:1").list(), "mlx5_1:1");
  EXPECT_EQ(all.among("mlx5_0,eth1,eth0").list(), "eth0,mlx5_0:1");
  EXPECT_EQ(all.among("^mlx5_0:1").list(), "eth0,mlx5_1:1");
  EXPECT_EQ(all.among("eth1").list(), "");
}

}  // namespace
}  // namespace gradwire::test
