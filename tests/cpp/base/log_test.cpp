#include "base/log.h"

#include <gtest/gtest.h>

#include <vector>

namespace gradwire {
namespace {

/// Runs nothing until it is told to.
struct ManualScheduler final : Scheduler, Embedder {
  TimePoint now() override { return {}; }
  void at(TimePoint /*when*/, Job job) override { jobs.push_back(std::move(job)); }
  void post(Lane /*lane*/, Job job) override { jobs.push_back(std::move(job)); }
  bool wait(Event& event, TimePoint /*deadline*/) override { return event.is_set(); }
  bool is_pool_thread() override { return false; }
  void warn(const std::string& message) override { warnings.push_back(message); }

  std::vector<Job> jobs;
  std::vector<std::string> warnings;
};

TEST(Log, KeepsTheFirstMessagesInOrderAndCountsTheRestWhileTheEmbedderIsBusy) {
  ManualScheduler scheduler;
  Log log(scheduler, scheduler);
  for (size_t i = 0; i < Log::kMostWaiting + 7; ++i) log.warn(std::to_string(i));
  ASSERT_EQ(scheduler.jobs.size(), 1U);
  scheduler.jobs[0]();
  ASSERT_EQ(scheduler.warnings.size(), Log::kMostWaiting + 1);
  EXPECT_EQ(scheduler.warnings[5], "5");
  EXPECT_EQ(scheduler.warnings.back(), "7 more warnings came faster than they could be logged");

  log.warn("later");
  scheduler.jobs.at(1)();
  EXPECT_EQ(scheduler.warnings.back(), "later");
}

}  // namespace
}  // namespace gradwire
