#include "base/log.h"

#include <gtest/gtest.h>

#include <vector>

namespace gradwire {
namespace {

/// Runs nothing until it is told to.
struct Stalled final : Scheduler, Embedder {
  TimePoint now() override { return {}; }
  void at(TimePoint /*when*/, Job job) override { jobs.push_back(std::move(job)); }
  void post(Lane /*lane*/, Job job) override { jobs.push_back(std::move(job)); }
  bool wait(Event& event, TimePoint /*deadline*/) override { return event.is_set(); }
  bool is_pool_thread() override { return false; }
  void warn(const std::string& message) override { warnings.push_back(message); }

  std::vector<Job> jobs;
  std::vector<std::string> warnings;
};

TEST(Log, KeepsTheFirstMessagesInOrderAndCountsTheRestWhileTheHostIsBusy) {
  Stalled stalled;
  Log log(stalled, stalled);
  for (size_t i = 0; i < Log::kMostWaiting + 7; ++i) log.warn(std::to_string(i));
  ASSERT_EQ(stalled.jobs.size(), 1U);
  stalled.jobs[0]();
  ASSERT_EQ(stalled.warnings.size(), Log::kMostWaiting + 1);
  EXPECT_EQ(stalled.warnings[5], "5");
  EXPECT_EQ(stalled.warnings.back(), "7 more warnings came faster than they could be logged");

  log.warn("later");
  stalled.jobs.at(1)();
  EXPECT_EQ(stalled.warnings.back(), "later");
}

}  // namespace
}  // namespace gradwire
