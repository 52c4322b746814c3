#include "base/thread_pool.h"

#include "gradwire/error.h"
#include "os/event_loop.h"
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
  static constexpr int kThreads = 32;

  explicit Pool(Duration stall_timeout = kWaitLimit)
      : pool(
            {kSlots, kThreads, stall_timeout},
            [this](TimePoint when, Job job) { loop.at(when, std::move(job)); }, spinner, embedder) {
  }

  ~Pool() override {
    release.set();
    loop.stop([] {});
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

  /// Posts a call that makes a nested one and waits for it, and so on down to `deepest`.
  void post_nested(uint32_t depth, uint32_t deepest, const std::shared_ptr<Event>& ended) {
    const auto job = [=, this] {
      EXPECT_LE(++active, kThreads);
      if (depth < deepest) {
        const auto inner = std::make_shared<Event>();
        post_nested(depth + 1, deepest, inner);
        pool.wait(*inner, kNever);
      }
      --active;
      ended->set();
    };
    pool.post(Lane::kHandler, job, depth, [=, this](const std::string& reason) {
      EXPECT_NE(reason.find("out of threads"), std::string::npos) << reason;
      ++refused;
      ended->set();
    });
  }

  Event release;
  Event done;
  std::atomic<int> started = 0;
  std::atomic<int> active = 0;
  std::atomic<int> refused = 0;
  EventLoop loop;
  NoMessages poller;
  Spinner spinner{poller, false};
  Embedder embedder;
  ThreadPool pool;
};

class PoolWithShortTimeout : public Pool {
 protected:
  PoolWithShortTimeout() : Pool(std::chrono::milliseconds(500)) {}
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

TEST_F(Pool, ABurstOfNestedCallsLeavesThreadsForTheDeeperOnes) {
  std::vector<std::shared_ptr<Event>> ends;
  for (int i = 0; i < 10 * kThreads; ++i) {
    post_nested(1, 5, ends.emplace_back(std::make_shared<Event>()));
  }
  for (const auto& ended : ends) ASSERT_TRUE(happens(*ended));
  EXPECT_EQ(refused, 0);
}

TEST_F(PoolWithShortTimeout, ACallNestedDeeperThanThereAreThreadsIsRefused) {
  const auto ended = std::make_shared<Event>();
  post_nested(1, 2 * kThreads, ended);
  ASSERT_TRUE(happens(*ended));
  EXPECT_EQ(refused, 1);
}

TEST_F(PoolWithShortTimeout, WaitsFailWhenTheJobThatWouldEndThemGetsNoThread) {
  for (int i = 0; i < kThreads; ++i) {
    pool.post(Lane::kPrompt, [this] {
      if (throws<Error>("out of threads", [this] { pool.wait(release, kNever); })) ++refused;
    });
  }
  pool.post(Lane::kPrompt, [this] { release.set(); });
  ASSERT_TRUE(happens(release));
  EXPECT_GT(refused, 0);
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
