#include "transport/ucx/messages.h"

#include "base/bytes.h"
#include "support/checks.h"
#include "transport/ucx/incoming_transfer.h"

namespace gradwire::test {
namespace {

using ucx::Announce;

testing::AssertionResult is_refused(std::string_view why, const ucx::Message& message) {
  return throws<ProtocolError>(why, [&] { ucx::decode(ucx::encode(message)); });
}

TEST(UcxMessages, SurviveEncodingButNotTruncation) {
  for (const ucx::Message& message :
       {ucx::Message(ucx::Hello{"machine"}), ucx::Message(ucx::Offer{"address"}),
        ucx::Message(ucx::Ready{}), ucx::Message(ucx::Decline{"why"}),
        ucx::Message(Announce{7, {{1, 5}, {3, 9, 257}}}), ucx::Message(ucx::FrameRemainder{7, ""}),
        ucx::Message(ucx::Sent{7})}) {
    const std::string head = ucx::encode(message);
    EXPECT_EQ(ucx::decode(head).index(), message.index());
    EXPECT_EQ(ucx::encode(ucx::decode(head)), head);
    for (size_t size = 0; size < head.size(); ++size) {
      EXPECT_THROW(ucx::decode(head.substr(0, size)), ProtocolError);
    }
  }
  EXPECT_THROW(ucx::decode("\xff\x07"), ProtocolError);
}

TEST(UcxMessages, StayWithinTheLimitsOfAFrame) {
  EXPECT_TRUE(is_refused("no address", ucx::Offer{""}));
  EXPECT_TRUE(is_refused("number of parts", Announce{1, {}}));
  EXPECT_TRUE(is_refused("empty part", Announce{1, {{0, 0}}}));
  EXPECT_TRUE(is_refused("too large", Announce{1, {{0, limits::kMessageBytes}, {1, 1}}}));
  EXPECT_TRUE(is_refused("out of order", Announce{1, {{2, 1}, {2, 1}}}));
  EXPECT_TRUE(is_refused("out of order", Announce{1, {{limits::kBlobs, 1}}}));
  EXPECT_TRUE(is_refused("impossible transfer", Announce{0, {{0, 1}}}));
  EXPECT_TRUE(is_refused("impossible transfer",
                         Announce{ucx::Fabric::kNumbers - 1, {{0, ucx::kPieceBytes + 1}}}));
}

TEST(UcxIncomingTransfer, RefusesARemainderThatLeavesAGapOrComesTwice) {
  ucx::IncomingTransfer gap(Announce{1, {{1, 8}}});
  EXPECT_THROW(gap.note_remainder({}), ProtocolError);
  ucx::IncomingTransfer twice(Announce{1, {{0, 8}}});
  twice.note_remainder({});
  EXPECT_THROW(twice.note_remainder({}), ProtocolError);
}

}  // namespace
}  // namespace gradwire::test
