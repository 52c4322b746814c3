#include "base/spinner.h"

#include <gtest/gtest.h>

namespace gradwire::test {
namespace {

TEST(Pace, SpinsLongOnlyWhileLongSpinsWouldEndInTime) {
  Pace pace;
  pace.note_wait(Pace::kShortSpin / 2);
  pace.note_wait(2 * Pace::kLongSpin);
  EXPECT_EQ(pace.spin_time(), Pace::kShortSpin);

  pace.note_wait(Pace::kLongSpin / 2);
  pace.note_wait(Pace::kShortSpin / 2);
  pace.note_wait(2 * Pace::kLongSpin);
  EXPECT_EQ(pace.spin_time(), Pace::kLongSpin);

  pace.note_wait(2 * Pace::kLongSpin);
  pace.note_wait(2 * Pace::kLongSpin);
  EXPECT_EQ(pace.spin_time(), Pace::kShortSpin);
}

}  // namespace
}  // namespace gradwire::test
