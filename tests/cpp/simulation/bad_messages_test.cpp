// Messages that no worker sends, straight into one that is running.
#include "simulation/sim_fixture.h"
#include "support/checks.h"

namespace gradwire::simulation {
namespace {

class BadMessages : public testing::Test {
 protected:
  /// A request from w1, with no arguments.
  void receive(const Request& request) {
    Writer head = message(MessageType::kRequest);
    request.write(head.put(uint64_t{1}));
    receive(sender.codec.pack(std::move(head), 0, {}, {}).head);
  }
  void receive(std::string head) {
    fixture.nodes[0].listener().on_frame(1, {std::move(head), {}});
    fixture.settle();
  }

  SimFixture fixture{2, false, [](Runtime&, const SimFixture::InvocationPtr& invocation) {
                       invocation->reply({});
                     }};
  Runtime& receiver = fixture.start(0);
  Runtime& sender = fixture.start(1);
};

TEST_F(BadMessages, AFetchOfAValueWhoseCreatorIsNoMemberLeavesNoReferenceCountBehind) {
  receive(Request{.service = Request::Service::kFetch, .subject = make_id(7, 1)});
  EXPECT_EQ(receiver.counts().at("values"), 0);
}

}  // namespace
}  // namespace gradwire::simulation
