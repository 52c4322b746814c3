#include "simulation/large_job.h"

#include <gtest/gtest.h>

namespace gradwire::simulation {
namespace {

void check_job_of(size_t size) {
  const std::vector<Outcome> outcomes = run_large_job(static_cast<int>(size));
  ASSERT_EQ(outcomes.size(), size);
  for (size_t rank = 0; rank < size; ++rank) {
    SCOPED_TRACE(testing::Message() << "rank " << rank);
    const Outcome& each = outcomes[rank];
    ASSERT_TRUE(each.trained_exactly);
    ASSERT_TRUE(each.holds_nothing);
    ASSERT_EQ(each.links_after_start, 0);
    ASSERT_EQ(each.messages_of_start, 0);
    ASSERT_EQ(each.links_after_training, 2);
    // Rank 0 sends everyone two probes, a stop and a close, and the others answer.
    ASSERT_LE(each.links_of_shutdown, rank == 0 ? size - 1 : 3);
    ASSERT_LE(each.messages_of_shutdown, rank == 0 ? 4 * (size - 1) : 6);
  }
}

TEST(LargeJob, SixteenWorkersStartTrainAndStop) {
  check_job_of(16);
}

TEST(LargeJob, AThousandAndTwentyFourWorkersStartTrainAndStop) {
  check_job_of(1024);
}

}  // namespace
}  // namespace gradwire::simulation
