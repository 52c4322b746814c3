#include "base/spinner.h"

#include <gtest/gtest.h>

namespace gradwire::test {
namespace {

TEST(SpinPolicy, SpinsLongOnlyWhileLongSpinsWouldEndInTime) {
  SpinPolicy policy;
  policy.note_wait(SpinPolicy::kShortSpin / 2);
  policy.note_wait(2 * SpinPolicy::kLongSpin);
  EXPECT_EQ(policy.spin_time(), SpinPolicy::kShortSpin);

  policy.note_wait(SpinPolicy::kLongSpin / 2);
  policy.note_wait(SpinPolicy::kShortSpin / 2);
  policy.note_wait(2 * SpinPolicy::kLongSpin);
  EXPECT_EQ(policy.spin_time(), SpinPolicy::kLongSpin);

  policy.note_wait(2 * SpinPolicy::kLongSpin);
  policy.note_wait(2 * SpinPolicy::kLongSpin);
  EXPECT_EQ(policy.spin_time(), SpinPolicy::kShortSpin);
}

}  // namespace
}  // namespace gradwire::test
