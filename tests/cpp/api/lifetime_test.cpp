#include <atomic>

#include "support/team.h"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;

size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST(Lifetime, AWorkerIsUsableOnlyBetweenJoinAndShutdown) {
  Worker early("early");
  EXPECT_TRUE(throws<Error>("call join() first", [&] { early.call("early", "f"); }));
  Team team;
  EXPECT_TRUE(throws<Error>("has joined already", [&] { team[0].join(); }));
  team.shutdown();
  EXPECT_TRUE(throws<WorkerLost>("shut down", [&] { team[0].call("b", "f"); }));
  EXPECT_TRUE(throws<Error>("shut down", [&] { const Context context(team[0]); }));
}

TEST(Lifetime, ADestroyedWorkerIsLostToTheOthersWhoGoOn) {
  Event started;
  Event release;
  Team team({"a", "b", "c"});
  team[2].define("hold", [&] {
    started.set();
    return happens(release);
  });
  team[2].define("one", [] { return 1; });
  team[0].define("relay", [&a = team[0]] { a.call("c", "hold"); });
  const Future<void> waiting = team[1].call_async("a", "relay");
  EXPECT_TRUE(happens(started));
  team.destroy(0);
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'a'", [&] { waiting.get(); }));
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'a'", [&] { team[1].call("a", "relay"); }));
  EXPECT_EQ(team[1].call<int>("c", "one"), 1);
  release.set();
}

TEST(Lifetime, HandlesOutliveTheirWorker) {
  Event release;
  Team team;
  team[1].define("one", [] { return 1; });
  team[1].define("hold", [&] { return happens(release); });
  const Future<int> done = team[0].call_async<int>("b", "one");
  const Future<void> pending = team[0].call_async("b", "hold");
  const Ref<int> theirs = team[0].remote<int>("b", "one");
  const Ref<int> own = team[0].make_ref(2);
  const Context context(team[0]);
  ASSERT_TRUE(eventually([&] { return done.ready(); }));
  team.destroy(0);
  release.set();

  EXPECT_EQ(done.get(), 1);
  EXPECT_EQ(done.then([](const Future<int>& one) { return one.get() + 2; }).get(), 3);
  EXPECT_EQ(own.local_value(), 2);
  EXPECT_EQ(theirs.owner(), "b");
  EXPECT_TRUE(throws<WorkerLost>("this worker has shut down", [&] { pending.get(); }));
  EXPECT_TRUE(throws<WorkerLost>("this worker has shut down", [&] { theirs.to_here(); }));
}

TEST(Lifetime, ShutdownWaitsForWorkThatNobodyWaitsFor) {
  std::atomic<int> hops = 0;
  Team team({"a", "b", "c"});
  for (int rank = 0; rank < 3; ++rank) {
    team[rank].define("hop", [&hops, &worker = team[rank], next = (rank + 1) % 3](int left) {
      ++hops;
      if (left == 1) return;
      worker.call_async(next, "nothing").then([&worker, next, left](const Future<void>&) {
        worker.call_async(next, "hop", left - 1);
      });
    });
    team[rank].define("nothing", [] {});
  }
  team[0].call_async("b", "hop", 200);
  team.shutdown();
  EXPECT_EQ(hops, 200);
}

TEST(Lifetime, AShutdownThatTimesOutNamesWhoHeldItUp) {
  Team team;
  team[1].define("shutdown", [&] { team[1].shutdown(); });
  EXPECT_TRUE(throws<RemoteError>("cannot be called from", [&] { team[0].call("b", "shutdown"); }));
  EXPECT_TRUE(throws<CallTimeout>("worker 'b'", [&] { team[0].shutdown(200ms); }));
}

TEST(Lifetime, ANameInADynamicGroupIsFreeOnceItsWorkerHasLeft) {
  const Folder folder;
  const auto as_rank = [&](int rank) {
    return Options{.init_method = "file://" + folder.file("store"), .rank = rank};
  };
  Worker client("client", as_rank(0));
  Worker first("server", as_rank(1));
  Worker second("server", as_rank(2));
  first.define("which", [] { return 1; });
  second.define("which", [] { return 2; });
  second.define("read", [](const Ref<int>& ref) { return ref.local_value(); });
  client.join();
  first.join();
  const Ref<int> old = client.remote<int>("server", "which");
  EXPECT_EQ(old.to_here(), 1);
  EXPECT_TRUE(throws<Error>("not unique", [&] { second.join(); }));
  first.shutdown(kWaitLimit);
  second.join();
  EXPECT_EQ(client.call<int>("server", "which"), 2);
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'server'", [&] { old.to_here(); }));
  EXPECT_TRUE(throws<RemoteError>("Lost worker 'server'", [&] { client.call(2, "read", old); }));
}

TEST(Lifetime, AJobLeavesNoDescriptorBehind) {
  const auto run_job = [] {
    Team team;
    team[1].define("size", [](const std::string& text) { return text.size(); });
    EXPECT_EQ(team[0].call<int>("b", "size", std::string(1 << 20, 'x')), 1 << 20);
  };
  run_job();  // libraries open some for good
  const size_t before = open_descriptors();
  run_job();
  EXPECT_EQ(open_descriptors(), before);
}

}  // namespace
}  // namespace gradwire::test
