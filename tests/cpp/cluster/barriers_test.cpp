#include <atomic>
#include <future>

#include "support/team.h"

namespace gradwire::test {
namespace {

using std::chrono::milliseconds;

TEST(Barriers, NobodyPassesBeforeEverybodyHasArrived) {
  Team team({"a", "b", "c"});
  std::atomic<int> arrivals = 0;
  std::vector<std::jthread> members;
  members.reserve(3);
  for (size_t rank = 0; rank < 3; ++rank) {
    members.emplace_back([&, rank] {
      for (int round = 1; round <= 50; ++round) {
        ++arrivals;
        team[rank].barrier();
        EXPECT_GE(arrivals, 3 * round);
      }
    });
  }
}

TEST(Barriers, ATimeoutNamesTheAbsentMemberWhoseOwnTurnFailsToo) {
  Team team({"a", "b", "c"});
  EXPECT_TRUE(throws<CallTimeout>("waiting for worker 'c'", [&] {
    team[1].barrier({"c", "b"}, milliseconds(10));
  }));
  EXPECT_TRUE(throws<CallTimeout>("waiting for worker 'c'", [&] { team[2].barrier({"b", "c"}); }));
  const std::jthread other([&] { team[1].barrier({"b", "c", "b"}); });
  team[2].barrier({"b", "c"});
}

TEST(Barriers, ALostMemberIsNamedToThoseWhoWaitAndThoseWhoComeLater) {
  Team team({"a", "b", "c"});
  auto waiting = std::async(std::launch::async, [&] { team[1].barrier(); });
  ASSERT_TRUE(eventually([&] { return team.count(0, "barriers") == 1; }));
  team.destroy(2);
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'c'", [&] { waiting.get(); }));
  EXPECT_TRUE(throws<WorkerLost>("Lost worker 'c'", [&] { team[0].barrier(); }));
}

TEST(Barriers, BadArgumentsAreRefused) {
  Team team;
  EXPECT_TRUE(throws<Error>("'a' is not one of", [&] { team[0].barrier({"b"}); }));
  EXPECT_TRUE(throws<Error>("'nobody'", [&] { team[0].barrier({"a", "nobody"}); }));
  EXPECT_TRUE(throws<Error>("negative", [&] { team[0].barrier({}, milliseconds(-1)); }));
  team[0].barrier({"a"});
}

}  // namespace
}  // namespace gradwire::test
