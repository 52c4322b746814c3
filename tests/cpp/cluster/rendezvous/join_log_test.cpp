#include "cluster/rendezvous/join_log.h"

#include "support/checks.h"

namespace gradwire::test {
namespace {

TEST(JoinLog, RefusesASignedRecordOfAWorldPastTheLimit) {
  const Key key("a key for this test", "");
  const auto read = [&](PeerId world_size) {
    const JoinRecord record{{.name = "w"}, static_cast<int>(world_size)};
    return JoinRecord::read_log(record.sign(key), key);
  };
  EXPECT_EQ(read(kMaxPeers).at(0).world_size, static_cast<int>(kMaxPeers));
  EXPECT_TRUE(throws<ProtocolError>("a world too large", [&] { read(kMaxPeers + 1); }));
}

}  // namespace
}  // namespace gradwire::test
