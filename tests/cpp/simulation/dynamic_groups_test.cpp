#include "runtime/boxed_object.h"
#include "simulation/sim_fixture.h"
#include "support/checks.h"

namespace gradwire::simulation {
namespace {

std::shared_ptr<Call> call(Runtime& from, PeerId to, const Payload& arguments = {}) {
  return from.client.start(to, {.function = "f"}, arguments, std::nullopt);
}

bool succeeded(Call& call) {
  return call.done().is_set() && !call.failure();
}

TEST(DynamicGroups, AWorkerCanUseANewcomerThatItHasOnlyHeardOfFromAThird) {
  std::shared_ptr<Reference> passed;
  SimFixture fixture(3, true, [&](Runtime&, const SimFixture::InvocationPtr& invocation) {
    passed = invocation->take_arguments().references.at(0);
    invocation->reply({});
  });
  Runtime& oldest = fixture.start(0);
  Runtime& middle = fixture.start(1);
  Runtime& newcomer = fixture.create(2);
  newcomer.peers.start();  // it serves, but has asked nobody for admission

  const auto value = std::make_shared<BoxedObject>(detail::Box::of(7));
  call(newcomer, 1, {.references = {newcomer.references.make(value)}});
  fixture.settle();
  ASSERT_TRUE(test::throws<Error>("no member 2", [&] { oldest.peers.member(2); }));
  const auto passing = call(middle, 0, {.references = {std::exchange(passed, nullptr)}});
  fixture.settle();
  ASSERT_TRUE(succeeded(*passing));
  EXPECT_EQ(oldest.peers.member(passed->owner()).name, "w2");

  const auto fetch = oldest.references.fetch(std::exchange(passed, nullptr), std::nullopt);
  fixture.settle();
  ASSERT_TRUE(succeeded(*fetch));
  EXPECT_EQ(from_value<int>(from_payload(oldest.codec.open(std::move(fetch->value())))), 7);
}

TEST(DynamicGroups, ANewcomerKnowsEveryMemberInTheFirstFunctionThatItRuns) {
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    size_t known = 0;
    const auto count_members = [&](Runtime& callee, const SimFixture::InvocationPtr& invocation) {
      known = callee.peers.members().size();
      invocation->reply({});
    };
    SimFixture fixture(3, true, count_members, seed);
    Runtime& oldest = fixture.create(0);
    std::shared_ptr<Call> first;
    oldest.peers.on_admitted([&](PeerId id) {
      if (id == 2) first = call(oldest, id);
    });
    oldest.start();
    fixture.start(1);
    fixture.start(2);
    fixture.settle();
    ASSERT_TRUE(succeeded(*first));
    EXPECT_EQ(known, 3) << "seed " << seed;
  }
}

TEST(DynamicGroups, AWorkerIsToldOfEachNewcomerOnceAndOnlyWhenThereIsWork) {
  SimFixture fixture(4, true, [](Runtime&, const SimFixture::InvocationPtr& invocation) {
    invocation->reply({});
  });
  std::vector<std::string> introduced;
  fixture.nodes[1].tap = [&](PeerId, const Frame& frame) {
    Reader in(frame.head);
    if (in.get<MessageType>() != MessageType::kMembers) return;
    while (!in.at_end()) introduced.push_back(Member::read(in).name);
  };
  Runtime& oldest = fixture.start(0);
  for (const PeerId id : {1, 2, 3}) fixture.start(id);
  EXPECT_TRUE(introduced.empty());
  call(oldest, 1);
  call(oldest, 1);
  fixture.settle();
  EXPECT_EQ(introduced, (std::vector<std::string>{"w2", "w3"}));
}

TEST(DynamicGroups, AWorkerThatLeavesServesTheCallsOfOneThatBeganToLeaveBefore) {
  SimFixture::InvocationPtr held;
  SimFixture fixture(
      2, true, [&](Runtime&, const SimFixture::InvocationPtr& invocation) { held = invocation; });
  Runtime& first = fixture.start(0);
  Runtime& second = fixture.start(1);
  first.begin_shutdown();
  fixture.settle();

  const auto late = call(first, 1);  // as one of its functions might
  const Event& left = second.begin_shutdown();
  fixture.settle();
  EXPECT_FALSE(left.is_set());

  ASSERT_NE(held, nullptr);
  std::exchange(held, nullptr)->reply({});
  fixture.settle();
  EXPECT_TRUE(succeeded(*late));
  EXPECT_TRUE(left.is_set());
}

}  // namespace
}  // namespace gradwire::simulation
