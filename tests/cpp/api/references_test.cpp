#include "support/team.h"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;

/// A value that cannot be sent, and that says when it is freed.
struct Tracked {
  explicit Tracked(Event& freed) : signal(&freed, [](Event* event) { event->set(); }) {}

  std::shared_ptr<Event> signal;
  int number = 7;
};

class Referring : public testing::Test {
 protected:
  Referring() {
    b.define("track", [this] { return Tracked(freed); });
    b.define("read", [](const Ref<Tracked>& ref) { return ref.local_value().number++; });
    b.define("late", [this](int number) { return happens(release) ? number : -1; });
    c.define("keep", [this](const Ref<Tracked>& ref) { kept = ref; });
  }

  Event freed;
  Event release;
  std::optional<Ref<Tracked>> kept;
  Team team{{"a", "b", "c"}};
  Worker& a = team[0];
  Worker& b = team[1];
  Worker& c = team[2];
};

TEST_F(Referring, TheOwnerUsesTheValueInPlace) {
  const Ref<Tracked> ref = a.remote<Tracked>("b", "track");
  EXPECT_EQ(ref.owner(), "b");
  EXPECT_FALSE(ref.is_owner());
  EXPECT_EQ(a.call<int>("b", "read", ref), 7);
  EXPECT_EQ(a.call<int>("b", "read", ref), 8);
}

TEST_F(Referring, ALocalValueCanBeFetchedByOthersAndByItsOwner) {
  const Ref<std::string> ref = a.make_ref(std::string("old"));
  c.define("fetch", [](const Ref<std::string>& each) { return each.to_here(); });
  ref.local_value() = "new";
  EXPECT_EQ(a.call<std::string>("c", "fetch", ref), "new");
  EXPECT_EQ(ref.to_here(), "new");
}

TEST_F(Referring, AReferenceCanBePassedOnBeforeItsValueExists) {
  Event arrived;
  c.define("fetch", [&](const Ref<int>& ref) {
    const Future<int> value = ref.fetch();
    arrived.set();
    return value.get();
  });
  const Future<int> fetched = a.call_async<int>("c", "fetch", a.remote<int>("b", "late", 5));
  EXPECT_TRUE(happens(arrived));
  release.set();
  EXPECT_EQ(fetched.get(), 5);
  team.shutdown();
}

TEST_F(Referring, AValueIsFreedWithItsLastHolder) {
  a.call("c", "keep", a.remote<Tracked>("b", "track"));
  ASSERT_TRUE(eventually([&] { return team.count(0, "handles") == 0; }));
  EXPECT_EQ(c.call<int>("b", "read", kept), 7);
  EXPECT_FALSE(freed.is_set());
  kept.reset();
  EXPECT_TRUE(happens(freed));
}

TEST_F(Referring, AValueIsFreedWhenItsLastHolderIsLost) {
  a.call("c", "keep", a.remote<Tracked>("b", "track"));
  EXPECT_EQ(c.call<int>("b", "read", kept), 7);
  team.destroy(2);
  EXPECT_TRUE(happens(freed));
}

TEST_F(Referring, AFailedCreationFailsEveryUse) {
  const Ref<Tracked> ref = a.remote<Tracked>("b", "missing");
  EXPECT_TRUE(throws<RemoteError>("no function 'missing'", [&] { ref.to_here(); }));
  EXPECT_TRUE(throws<RemoteError>("no function 'missing'", [&] { a.call("b", "read", ref); }));
}

TEST_F(Referring, AFetchEndsAtItsOwnTimeoutAndAtTheCreations) {
  EXPECT_TRUE(throws<CallTimeout>("to_here()", [&] { a.remote<int>(1, "late", 1).to_here(20ms); }));
  EXPECT_TRUE(throws<CallTimeout>("'late'", [&] {
    a.remote<int>({1, 20ms}, "late", 1).to_here();
  }));
  release.set();
}

TEST_F(Referring, MisuseSaysWhatToDoInstead) {
  const Ref<Tracked> ref = a.remote<Tracked>("b", "track");
  EXPECT_TRUE(throws<Error>("Fetch it with to_here()", [&] { ref.local_value(); }));
  EXPECT_TRUE(throws<RemoteError>("specialise gradwire::Codec", [&] { ref.to_here(); }));
  EXPECT_TRUE(throws<Error>("belongs to another worker", [&] { c.call("b", "read", ref); }));
  EXPECT_TRUE(
      throws<RemoteError>("but the value is a int", [&] { b.call(1, "read", b.make_ref(1)); }));
}

TEST_F(Referring, AValueMayHoldReferencesAndFreesThemInTurn) {
  c.define("wrap", [](const Ref<Tracked>& inner) { return std::vector{inner}; });
  using Wrapped = std::vector<Ref<Tracked>>;
  std::optional outer = a.remote<Wrapped>("c", "wrap", a.remote<Tracked>("b", "track"));
  EXPECT_EQ(a.call<int>("b", "read", outer->to_here().at(0)), 7);
  outer.reset();
  EXPECT_TRUE(happens(freed));
}

}  // namespace
}  // namespace gradwire::test
