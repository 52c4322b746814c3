#include "transport/stream/stripes/reassembly.h"

#include "base/bytes.h"
#include "support/checks.h"

namespace gradwire::test {
namespace {

class Reassembling : public testing::Test {
 protected:
  bool put(const PieceHeader& piece, std::string_view bytes) {
    bytes.copy(reassembly.begin(piece).data(), bytes.size());
    return reassembly.finish(piece);
  }

  testing::AssertionResult refuses(std::string_view why, const PieceHeader& piece) {
    return throws<ProtocolError>(why, [&] { reassembly.begin(piece); });
  }

  const std::shared_ptr<PagePool> pages = std::make_shared<PagePool>();
  Reassembly reassembly{*pages};
};

TEST_F(Reassembling, TakesPiecesInAnyOrderAndHoldsABlobUntilItIsAnnounced) {
  EXPECT_FALSE(put({1, 6, 4, 2}, "ef"));
  reassembly.begin({1, 6, 0, 4});
  reassembly.abandon({1, 6, 0, 4});
  EXPECT_TRUE(put({1, 6, 0, 4}, "abcd"));
  EXPECT_FALSE(reassembly.take_whole(1));
  EXPECT_EQ(reassembly.take_whole(2).value().second.view(), "abcdef");
  EXPECT_FALSE(reassembly.take_whole(2));
}

TEST_F(Reassembling, RefusesPiecesThatCouldReachOtherMemory) {
  EXPECT_TRUE(refuses("too large", {0, limits::kMessageBytes + 1, 0, 1}));
  EXPECT_TRUE(refuses("outside its blob", {0, 4, 0, 0}));
  EXPECT_TRUE(refuses("outside its blob", {0, 4, 0, 5}));
  EXPECT_TRUE(refuses("outside its blob", {0, 4, 3, 2}));
  EXPECT_TRUE(refuses("outside its blob", {0, 4, UINT64_MAX, 2}));
  reassembly.begin({0, 4, 0, 3});
  EXPECT_TRUE(refuses("does not fit", {0, 8, 7, 1}));
  EXPECT_TRUE(refuses("does not fit", {0, 4, 0, 2}));
}

}  // namespace
}  // namespace gradwire::test
