#include "protocol/router.h"

#include "support/checks.h"

namespace gradwire::test {
namespace {

TEST(Router, GivesAFrameToTheHandlerOfItsTypeAndRefusesOtherTypes) {
  Router router;
  std::vector<uint64_t> seen;
  router.handle(MessageType::kCredit, [&](PeerId from, Reader& in, Frame&) {
    seen = {from, in.get<uint64_t>()};
  });
  const auto dispatch = [&](Writer head) {
    Frame frame{head.take(), {}};
    router.dispatch(3, frame);
  };
  dispatch(std::move(message(MessageType::kCredit).put(uint64_t{7})));
  EXPECT_EQ(seen, (std::vector<uint64_t>{3, 7}));
  EXPECT_TRUE(
      throws<ProtocolError>("does not serve", [&] { dispatch(message(MessageType::kPing)); }));
  EXPECT_THROW(dispatch(message(MessageType{200})), ProtocolError);
}

}  // namespace
}  // namespace gradwire::test
