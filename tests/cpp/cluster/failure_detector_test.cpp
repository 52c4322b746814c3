#include "cluster/peers.h"

#include <gtest/gtest.h>

#include <utility>

namespace gradwire::test {
namespace {

/// Counts what is sent, and delivers nothing.
struct CountingLink final : Link {
  void send(FrameView /*frame*/) override { ++frames_sent; }
  void close(std::string /*reason*/) override {}
  uint64_t bytes_received() const override { return bytes_in; }
  std::string_view kind() const override { return "counting"; }

  int frames_sent = 0;
  uint64_t bytes_in = 0;
};

/// One link, and a timer that the test fires.
struct FakePlatform final : Network, Scheduler {
  std::string address() const override { return ""; }
  void start(PeerId /*self*/, std::string /*greeting*/, Listener& /*listener*/) override {}
  std::shared_ptr<Link> connect(PeerId /*peer*/, const std::string& /*address*/) override {
    return link;
  }
  Blob allocate(size_t size) override { return Blob::allocate(size); }
  void stop() override {}

  TimePoint now() override { return time; }
  void at(TimePoint when, Job job) override { timer = {when, std::move(job)}; }
  void post(Lane /*lane*/, Job job) override { job(); }
  bool wait(Event& event, TimePoint /*deadline*/) override { return event.is_set(); }
  bool is_pool_thread() override { return false; }

  void fire_timer() {
    time = timer.first;
    std::exchange(timer.second, nullptr)();
  }

  const std::shared_ptr<CountingLink> link = std::make_shared<CountingLink>();
  TimePoint time;
  std::pair<TimePoint, Job> timer;
};

TEST(FailureDetection, AReceiverShowsLifeWhileTheSendersPingIsStuckBehindItsBacklog) {
  constexpr Duration kFailureTimeout = std::chrono::seconds(4);
  FakePlatform platform;
  Embedder embedder;
  const Environment env{platform, embedder};
  Peers peers(env, platform, {0, {{0, 0, "receiver", ""}, {1, 1, "sender", ""}}}, kFailureTimeout);
  peers.start();
  ASSERT_TRUE(peers.watch(1));

  TimePoint last_sent = platform.time;
  while (platform.time < TimePoint(3 * kFailureTimeout)) {
    ++platform.link->bytes_in;
    platform.fire_timer();
    ASSERT_LE(platform.time - last_sent, kFailureTimeout / 4);
    if (std::exchange(platform.link->frames_sent, 0) > 0) last_sent = platform.time;
  }
  EXPECT_FALSE(peers.end_reason(1));
}

}  // namespace
}  // namespace gradwire::test
