#include "api/values.h"
#include "simulation/stage.h"
#include "support/checks.h"

namespace gradwire::simulation {
namespace {

std::shared_ptr<Call> call(Runtime& from, PeerId to, const Payload& arguments = {}) {
  return from.calls.start(to, {.function = "f"}, arguments, std::nullopt);
}

bool succeeded(Call& call) {
  return call.done().is_set() && !call.failure();
}

TEST(DynamicGroups, AWorkerCanUseANewcomerThatItHasOnlyHeardOfFromAThird) {
  std::shared_ptr<Reference> passed;
  Stage stage(3, true, [&](Runtime&, const Stage::Serving& invocation) {
    passed = invocation->take_arguments().references.at(0);
    invocation->reply({});
  });
  Runtime& oldest = stage.start(0);
  Runtime& middle = stage.start(1);
  Runtime& newcomer = stage.cast(2);
  newcomer.peers.start();  // it serves, but has asked nobody for admission

  const auto value = std::make_shared<BoxedObject>(detail::Box::of(7));
  call(newcomer, 1, {.references = {newcomer.references.make(value)}});
  stage.settle();
  ASSERT_TRUE(test::throws<Error>("no member 2", [&] { oldest.peers.member(2); }));
  const auto passing = call(middle, 0, {.references = {std::exchange(passed, nullptr)}});
  stage.settle();
  ASSERT_TRUE(succeeded(*passing));
  EXPECT_EQ(oldest.peers.member(passed->owner()).name, "w2");

  const auto fetch = oldest.references.fetch(std::exchange(passed, nullptr), std::nullopt);
  stage.settle();
  ASSERT_TRUE(succeeded(*fetch));
  EXPECT_EQ(from_value<int>(from_payload(oldest.courier.open(std::move(fetch->value())))), 7);
}

TEST(DynamicGroups, AWorkerIsToldOfEachNewcomerOnceAndOnlyWhenThereIsWork) {
  Stage stage(4, true, [](Runtime&, const Stage::Serving& invocation) { invocation->reply({}); });
  std::vector<std::string> introduced;
  stage.nodes[1].tap = [&](PeerId, const Frame& frame) {
    Reader in(frame.head);
    if (in.get<MessageType>() != MessageType::kMembers) return;
    while (!in.at_end()) introduced.push_back(Member::read(in).name);
  };
  Runtime& oldest = stage.start(0);
  for (const PeerId id : {1, 2, 3}) stage.start(id);
  EXPECT_TRUE(introduced.empty());
  call(oldest, 1);
  call(oldest, 1);
  stage.settle();
  EXPECT_EQ(introduced, (std::vector<std::string>{"w2", "w3"}));
}

TEST(DynamicGroups, AWorkerThatLeavesServesTheCallsOfOneThatBeganToLeaveBefore) {
  Stage::Serving held;
  Stage stage(2, true, [&](Runtime&, const Stage::Serving& invocation) { held = invocation; });
  Runtime& first = stage.start(0);
  Runtime& second = stage.start(1);
  first.begin_shutdown();
  stage.settle();

  const auto late = call(first, 1);  // as one of its functions might
  const Event& left = second.begin_shutdown();
  stage.settle();
  EXPECT_FALSE(left.is_set());

  ASSERT_NE(held, nullptr);
  std::exchange(held, nullptr)->reply({});
  stage.settle();
  EXPECT_TRUE(succeeded(*late));
  EXPECT_TRUE(left.is_set());
}

}  // namespace
}  // namespace gradwire::simulation
