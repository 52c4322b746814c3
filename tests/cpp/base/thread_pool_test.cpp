#include "base/thread_pool.h"

#include "support/checks.h"

namespace gradwire::test {
namespace {

struct NoMessages final : Poller {
  void begin_polling() override {}
  void end_polling() override {}
  bool poll() override { return false; }
};

class Pool : public testing::Test {
 protected:
  static constexpr int kSlots = 2;

  ~Pool() override {
    release.set();
    pool.stop(Duration::zero());
  }

  /// Posts handlers that keep their slot until `release`.
  void post_blockers(int count) {
    for (int i = 0; i < count; ++i) {
      pool.post(Lane::kHandler, [this] {
        ++started;
        EXPECT_TRUE(happens(release));
      });
    }
  }

  Event release;
  Event done;
  std::atomic<int> started = 0;
  NoMessages poller;
  Spinner spinner{poller, false};
  Host host;
  ThreadPool pool{kSlots, spinner, host};
};

TEST_F(Pool, HandlersWaitForASlotAndPromptJobsDoNot) {
  post_blockers(kSlots + 3);
  ASSERT_TRUE(eventually([&] { return started >= kSlots; }));
  pool.post(Lane::kPrompt, [this] { done.set(); });
  EXPECT_TRUE(happens(done));
  EXPECT_EQ(started, kSlots);
  release.set();
  EXPECT_TRUE(eventually([&] { return started == kSlots + 3; }));
}

TEST_F(Pool, AHandlerThatWaitsGivesUpItsSlot) {
  for (int i = 0; i < 5 * kSlots; ++i) {
    pool.post(Lane::kHandler, [this] { pool.wait(release, kNever); });
  }
  pool.post(Lane::kHandler, [this] { done.set(); });
  EXPECT_TRUE(happens(done));
}

TEST_F(Pool, AWaitEndsAtItsDeadline) {
  EXPECT_FALSE(pool.wait(done, Clock::now() + std::chrono::milliseconds(1)));
}

TEST_F(Pool, StopRunsWhatIsQueuedAndLaterJobsRunAtOnce) {
  for (int i = 0; i < 1000; ++i) pool.post(Lane::kHandler, [this] { ++started; });
  pool.stop(Duration::zero());
  EXPECT_EQ(started, 1000);
  pool.post(Lane::kPrompt, [this] { done.set(); });
  EXPECT_TRUE(done.is_set());
}

}  // namespace
}  // namespace gradwire::test
