#include <algorithm>
#include <array>
#include <ostream>
#include <set>

#include "transport/endpoint.h"
#include "transport/piecewise_source.h"

namespace gradwire::test {
namespace {

using limits::kKiB;
using limits::kMiB;

/// A kind of link, and for UCX the transports that it may use.
struct LinkConfig {
  const char* name;
  std::string_view link;
  const char* ucx = nullptr;

  bool is_striped() const { return link.ends_with("+stripes"); }
};

void PrintTo(const LinkConfig& config, std::ostream* out) {
  *out << config.name;
}

/// What a link reports when its peer has closed it for `reason`.
std::string quoting(const std::string& reason) {
  return "it closed the link to this worker, reporting \"" + reason + "\"";
}

class Links : public testing::TestWithParam<LinkConfig> {
 protected:
  void SetUp() override {
    if (GetParam().is_striped()) {
      ASSERT_TRUE(happens(receiver.linked));
      ASSERT_TRUE(stripes_come_up(*link) && stripes_come_up(*receiver.accepted));
    }
    if (GetParam().ucx == nullptr) return;
    if (!ucx::Fabric::is_built()) GTEST_SKIP() << "gradwire was built without UCX";
    ASSERT_TRUE(happens(receiver.linked));
    ASSERT_TRUE(ucx_comes_up(*link) && ucx_comes_up(*receiver.accepted));
  }

  static bool stripes_come_up(Link& link) {
    StripeSender& stripes = dynamic_cast<StreamLink&>(link).stripe_sender();
    return eventually([&] { return link.kind() != "connecting" && stripes.accepts(kMiB); });
  }

  static std::unique_ptr<ucx::Fabric> fabric() {
    const bool wanted = GetParam().ucx != nullptr && ucx::Fabric::is_built();
    return wanted ? ucx::Fabric::open("127.0.0.1") : nullptr;
  }

  void pause_receiver() {
    send(*link, "pause");
    ASSERT_TRUE(happens(receiver.paused));
  }

  const UcxTransports transports{GetParam().ucx != nullptr ? GetParam().ucx : ""};
  Endpoint sender{0, GetParam().link, fabric()};
  Endpoint receiver{1, GetParam().link, fabric()};
  const std::shared_ptr<Link> link = sender.network.connect(1, receiver.network.address());
};

INSTANTIATE_TEST_SUITE_P(, Links,
                         testing::Values(LinkConfig{"shm", "shm"}, LinkConfig{"tcp", "tcp"},
                                         LinkConfig{"tls", "tls"},
                                         LinkConfig{"tcp_striped", "tcp+stripes"},
                                         LinkConfig{"tls_striped", "tls+stripes"},
                                         LinkConfig{"ucx_tcp", "tcp", "tcp"},
                                         LinkConfig{"ucx_shm", "tcp", "posix,cma"}),
                         testing::PrintToStringParamName());

TEST_P(Links, CarryFramesBothWays) {
  send(*link, "there");
  EXPECT_EQ(receiver.next().head, "there");
  send(*receiver.accepted, "back");
  EXPECT_EQ(sender.next().head, "back");
  EXPECT_EQ(link->kind(), GetParam().ucx != nullptr ? "tcp+ucx" : GetParam().link.substr(0, 3));
  EXPECT_TRUE(eventually([&] { return link->bytes_received() > 0; }));
}

TEST_P(Links, KeepEachThreadsFramesWithoutBlobsInOrder) {
  constexpr int kFrames = 3000;
  const auto head = [](char thread, int number) {
    return thread + std::to_string(number) + std::string(number % 997, '.');
  };
  const auto send_all = [&](char thread) {
    for (int number = 0; number < kFrames; ++number) send(*link, head(thread, number));
  };
  const std::array threads{std::jthread(send_all, 0), std::jthread(send_all, 1)};
  std::array<int, 2> next{};
  for (int count = 0; count < 2 * kFrames; ++count) {
    const std::string got = receiver.next().head;
    ASSERT_EQ(got, head(got[0], next.at(got[0])++));
  }
}

void send_from(PiecewiseSource& source, Link& link, std::string_view host_blob = "") {
  const std::array<std::string_view, 3> blobs{host_blob, source.view(), host_blob};
  const std::array<BlobSource*, 3> sources{nullptr, &source, nullptr};
  link.send({"sourced", blobs, sources});
}

TEST_P(Links, CarryBlobsFromASourceAmongOthers) {
  for (const size_t size : {size_t{1}, 40 * kKiB, 128 * kKiB, 1400 * kKiB, 9 * kMiB}) {
    PiecewiseSource source(pattern(size, 1));
    const std::string other = pattern(size, 2);
    send_from(source, *link, other);
    const Frame frame = receiver.next();
    EXPECT_TRUE(frame.blobs.at(0).view() == other && frame.blobs.at(1).view() == pattern(size, 1) &&
                frame.blobs.at(2).view() == other)
        << size;
  }
}

TEST_P(Links, KeepSendingWhileASourceIsSlow) {
  send(*link, "up");
  receiver.next();
  PiecewiseSource source(pattern(kMiB, 1));
  source.between_pieces = [&] {
    send(*link, "small");
    EXPECT_EQ(receiver.next().head, "small");
    // The first piece is on its way before the second is fetched. UCX's pieces are larger.
    EXPECT_TRUE(link->kind() == "shm" || link->kind() == "tcp+ucx" ||
                eventually([&] { return receiver.accepted->bytes_received() >= 700 * kKiB; }));
    send(*link, "large", {pattern(kMiB, 2)});
  };
  send_from(source, *link);
  for (int count = 0; count < 2; ++count) {
    const Frame frame = receiver.next();
    EXPECT_TRUE(frame.head == "large" ? frame.blobs.at(0).view() == pattern(kMiB, 2)
                                      : frame.blobs.at(1).view() == pattern(kMiB, 1));
  }
}

TEST_P(Links, CloseWhenASourceFails) {
  send(*link, "up");
  receiver.next();
  PiecewiseSource source(pattern(kMiB));
  source.between_pieces = [] { throw std::runtime_error("the device is broken"); };
  send_from(source, *link);
  ASSERT_TRUE(happens(sender.closed));
  EXPECT_TRUE(sender.close_reason.ends_with("the device is broken")) << sender.close_reason;
  ASSERT_TRUE(happens(receiver.closed));
  EXPECT_EQ(receiver.close_reason, quoting(sender.close_reason));
}

TEST_P(Links, CloseWhenThereIsNoMemoryToQueueAllOfAFrame) {
  // No string can take this head, so it is refused unread, but after its record has begun.
  const std::string start = "head";
  send(*link, {start.data(), start.max_size()});
  ASSERT_TRUE(happens(sender.closed));
  EXPECT_NE(sender.close_reason.find("could not be queued"), std::string::npos);
}

TEST_P(Links, CarryEverySizeAroundEachThreshold) {
  for (const size_t threshold : {size_t{1}, 16 * kKiB, 32 * kKiB, 64 * kKiB, 128 * kKiB, 512 * kKiB,
                                 kMiB, 2 * kMiB, 4 * kMiB}) {
    for (const size_t size : {threshold - 1, threshold, threshold + 1}) {
      const std::string bytes = pattern(size, size);
      send(*link, bytes, {bytes, "small", bytes});
      const Frame frame = receiver.next();
      ASSERT_EQ(frame.blobs.size(), 3);
      EXPECT_TRUE(frame.head == bytes && frame.blobs[0].view() == bytes &&
                  frame.blobs[1].view() == "small" && frame.blobs[2].view() == bytes)
          << size;
      EXPECT_EQ(reinterpret_cast<uintptr_t>(frame.blobs[2].data()) % 64, 0) << size;
    }
  }
}

TEST_P(Links, DoNotMakeASmallFrameWaitForTheBytesOfALargeOne) {
  if (GetParam().is_striped()) GTEST_SKIP() << "a paused link's stripes go on; see Stripes";
  pause_receiver();
  const std::string large = pattern(64 * kMiB);
  send(*link, "large", {large});
  send(*link, "small");
  receiver.resume.set();
  if (link->kind() == "shm") {  // the large one is there at once, and none of it is in the stream
    EXPECT_TRUE(receiver.next().blobs.at(0).view() == large);
    EXPECT_EQ(receiver.next().head, "small");
    EXPECT_LT(receiver.accepted->bytes_received(), kKiB);
  } else {
    EXPECT_EQ(receiver.next().head, "small");
    EXPECT_TRUE(receiver.next().blobs.at(0).view() == large);
  }
}

TEST_P(Links, DeliverTheBytesAsTheyWereAtTheSend) {
  pause_receiver();
  for (const size_t size : {kKiB, 100 * kKiB, 32 * kMiB}) {
    std::string bytes = pattern(size);
    send(*link, std::to_string(size), {bytes});
    bytes.assign(size, 'x');
  }
  receiver.resume.set();
  for (int count = 0; count < 3; ++count) {
    const Frame frame = receiver.next();
    EXPECT_TRUE(frame.blobs.at(0).view() == pattern(std::stoul(frame.head)));
  }
}

TEST_P(Links, ReuseTheMemoryOfADroppedBlobButNeverOfAHeldOne) {
  send(*link, "held", {pattern(kMiB)});
  const Frame held = receiver.next();
  constexpr size_t kRounds = 20;
  std::set<const char*> places;
  for (size_t seed = 1; seed <= kRounds; ++seed) {
    send(*link, "dropped", {pattern(kMiB, seed)});
    places.insert(receiver.next().blobs.at(0).data());
  }
  EXPECT_LT(places.size(), kRounds / 2);
  sender.network.stop();
  receiver.network.stop();
  EXPECT_TRUE(held.blobs.at(0).view() == pattern(kMiB));
}

TEST_P(Links, DeliverWhatWasSentBeforeACloseAndTellBothEnds) {
  pause_receiver();
  send(*link, "last");
  link->close("enough");
  ASSERT_TRUE(happens(sender.closed));
  send(*link, "too late");
  receiver.resume.set();
  ASSERT_TRUE(happens(receiver.closed));
  EXPECT_EQ(sender.close_reason, "enough");
  EXPECT_EQ(receiver.close_reason, quoting("enough"));
  EXPECT_EQ(receiver.next().head, "last");
}

TEST_P(Links, GiveTheReasonForACloseBehindABacklog) {
  // The backlog is a frame's head, or a blob in chunks.
  const std::string large = pattern(16 * kMiB);
  for (const bool in_head : {true, false}) {
    Endpoint closer(2, GetParam().link);
    Endpoint slow(3, GetParam().link);
    const std::shared_ptr<Link> full = closer.network.connect(3, slow.network.address());
    send(*full, "pause");
    ASSERT_TRUE(happens(slow.paused));
    for (int count = 0; count < 2; ++count) {
      in_head ? send(*full, large, {"inline"}) : send(*full, "large", {large});
    }
    full->close("enough");
    ASSERT_TRUE(happens(closer.closed));
    slow.resume.set();
    ASSERT_TRUE(happens(slow.closed));
    EXPECT_EQ(slow.close_reason, quoting("enough"));
    while (slow.has_frames()) {
      const Frame frame = slow.next();
      EXPECT_TRUE((in_head ? frame.head : frame.blobs.at(0).view()) == large);
    }
  }
}

TEST_P(Links, GiveTheReasonForACloseToAPeerThatIsStillWriting) {
  send(*link, "bad");
  const std::string bytes = pattern(16 * kKiB);
  while (!receiver.closed.is_set() || !sender.closed.is_set()) send(*link, bytes);
  EXPECT_EQ(sender.close_reason, quoting(receiver.close_reason));
}

TEST_P(Links, TellTheDialerWhyItIsRefused) {
  Endpoint outsider(2, GetParam().link);
  receiver.refused = 2;
  outsider.network.connect(1, receiver.network.address());
  ASSERT_TRUE(happens(outsider.closed));
  EXPECT_EQ(outsider.close_reason, quoting("it is not a member of this job"));
}

TEST_P(Links, CloseWhenTheListenerThrows) {
  send(*link, "bad");
  ASSERT_TRUE(happens(receiver.closed));
  EXPECT_NE(receiver.close_reason.find("a bad frame"), std::string::npos);
  ASSERT_TRUE(happens(sender.closed));
  EXPECT_EQ(sender.close_reason, quoting(receiver.close_reason));
}

TEST(Dialling, AnAddressThatCannotBeReadClosesTheLinkInsteadOfThrowing) {
  Endpoint dialer(0, "tcp");
  dialer.network.connect(1, "junk");
  ASSERT_TRUE(happens(dialer.closed));
  EXPECT_NE(dialer.close_reason.find("address cannot be read"), std::string::npos);
}

TEST_P(Links, CloseWhenTheListenerThrowsAtALargeFrame) {
  send(*link, "bad", {pattern(4 * kMiB)});
  ASSERT_TRUE(happens(receiver.closed));
  EXPECT_NE(receiver.close_reason.find("a bad frame"), std::string::npos);
  ASSERT_TRUE(happens(sender.closed));
  EXPECT_EQ(sender.close_reason, quoting(receiver.close_reason));
}

TEST_P(Links, DeliverALargeFrameWholeOrNotAtAllWhenItsSenderStops) {
  pause_receiver();
  send(*link, "large", {pattern(32 * kMiB)});
  sender.network.stop();
  receiver.resume.set();
  ASSERT_TRUE(happens(receiver.closed));
  while (receiver.has_frames())
    EXPECT_TRUE(receiver.next().blobs.at(0).view() == pattern(32 * kMiB));
}

TEST_P(Links, CloseWhenThePeerStops) {
  send(*link, "hello");
  receiver.next();
  receiver.network.stop();
  ASSERT_TRUE(happens(sender.closed));
  EXPECT_EQ(sender.close_reason, "it has shut down");
  EXPECT_FALSE(receiver.closed.is_set());
}

}  // namespace
}  // namespace gradwire::test
