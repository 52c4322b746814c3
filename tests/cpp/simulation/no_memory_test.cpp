// A worker that has no memory for the copy of a message to itself.
#include <new>

#include "runtime/boxed_object.h"
#include "simulation/sim_fixture.h"
#include "support/checks.h"

namespace gradwire::simulation {
namespace {

/// With a reference, and long enough to travel as a blob.
Payload large_payload(Runtime& runtime) {
  return {
      .bytes = std::string(60'000, 'x'),
      .references = {runtime.references.make(std::make_shared<BoxedObject>(detail::Box::of(7)))}};
}

class NoMemory : public testing::Test {
 protected:
  NoMemory() { fixture.nodes[0].out_of_memory = true; }

  std::shared_ptr<Call> call(const Payload& arguments) {
    return worker.client.start(0, {.function = "f"}, arguments, std::nullopt);
  }
  void expect_nothing_left() {
    fixture.settle();
    for (const auto& [what, count] : worker.counts()) EXPECT_EQ(count, 0) << what;
  }

  SimFixture fixture{1, false, [](Runtime& runtime, const SimFixture::InvocationPtr& invocation) {
                       invocation->reply(large_payload(runtime));
                     }};
  Runtime& worker = fixture.start(0);
};

TEST_F(NoMemory, ARequestIsRefusedAndUsesUpNoCredit) {
  // Together more than the window.
  for (int count = 0; count < 320; ++count) {
    ASSERT_THROW(call(large_payload(worker)), std::bad_alloc);
  }
  expect_nothing_left();
  fixture.nodes[0].out_of_memory = false;
  const auto next = call({});
  fixture.settle();
  EXPECT_TRUE(next->done().is_set() && !next->failure());
}

TEST_F(NoMemory, RequestsThatWereHeldBackStillRun) {
  fixture.nodes[0].out_of_memory = false;
  std::vector<std::shared_ptr<Call>> calls(320);
  for (auto& each : calls) each = call(large_payload(worker));
  ASSERT_GT(worker.client.held_back(), 0);
  fixture.nodes[0].out_of_memory = true;
  fixture.settle();
  for (const auto& each : calls) {
    ASSERT_TRUE(each->done().is_set() && each->failure());
    EXPECT_EQ(each->failure()->kind, Failure::Kind::kRemote);  // its function has run
  }
  calls.clear();
  expect_nothing_left();
}

TEST_F(NoMemory, AReplyFailsItsCall) {
  const auto failed = call({});
  fixture.settle();
  ASSERT_TRUE(failed->done().is_set() && failed->failure());
  EXPECT_TRUE(test::throws<RemoteError>("the result could not be sent",
                                        [&] { failed->failure()->raise(); }));
  expect_nothing_left();
}

}  // namespace
}  // namespace gradwire::simulation
