#include "os/mapping.h"

#include <sys/resource.h>

#include "base/limits.h"
#include "support/checks.h"

namespace gradwire::test {
namespace {

TEST(SharedMemory, PastTheLimitOnFileSizesIsAnErrorAndNoSignal) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit lowered{limits::kGiB, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &lowered), 0);
  EXPECT_TRUE(create_shared_memory(limits::kKiB));
  EXPECT_TRUE(throws<IoError>("ulimit -f", [] { create_shared_memory(limits::kGiB + 1); }));
  EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);
}

}  // namespace
}  // namespace gradwire::test
