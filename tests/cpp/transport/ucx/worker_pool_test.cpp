// What becomes of UCP workers and connections where setting up does not go through.
#include <sys/resource.h>

#include <fstream>
#include <future>
#include <optional>

#include "support/folder.h"
#include "transport/endpoint.h"

namespace gradwire::test {
namespace {

using ucx::Fabric;

constexpr size_t kProbeBytes = 256 * limits::kKiB;
constexpr Duration kTimeToClose = std::chrono::seconds(1);

size_t open_segments() {
  size_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(entry, closed);
    if (target.find("ucx_shm") != std::string::npos) ++count;
  }
  return count;
}

struct Answer {
  std::string address;
  std::string error;
};

Answer expect(Fabric& fabric, PeerId peer) {
  const auto answer = std::make_shared<std::promise<Answer>>();
  fabric.expect(peer, fabric.machine(), [answer](const auto& address, const auto& error) {
    answer->set_value({address, error});
  });
  return answer->get_future().get();
}

/// Returns when the fabric has done what it was told, and what it put off for up to `delay`.
void settle(Fabric& fabric, Duration delay = {}) {
  const auto done = std::make_shared<Event>();
  EventLoop& loop = fabric.loop();
  loop.post([&loop, delay, done] { loop.at(Clock::now() + delay, [done] { done->set(); }); });
  ASSERT_TRUE(happens(*done));
}

/// The error, if there is one at once.
std::string connect(Fabric& fabric, PeerId peer, const std::string& address) {
  const auto failure = std::make_shared<std::string>();
  fabric.connect(peer, address, [failure](const std::string& error) { *failure = error; });
  settle(fabric);
  return *failure;
}

/// Holds a fabric's thread, as if its process were stopped.
class Stall {
 public:
  explicit Stall(Fabric& fabric) {
    fabric.loop().post([over = over_.get_future().share()] { over.wait(); });
  }

 private:
  std::promise<void> over_;  // breaking it ends the wait
};

/// Starts what a channel does on an offer. The event is set if the peer's probe arrives.
std::shared_ptr<Event> probe(Fabric& fabric, PeerId self, PeerId peer, const std::string& address) {
  const auto outgoing = std::make_shared<Blob>(Blob::allocate(kProbeBytes));
  const auto incoming = std::make_shared<Blob>(Blob::allocate(kProbeBytes));
  auto arrived = std::make_shared<Event>();
  fabric.connect(peer, address, [](const std::string& /*error*/) {});
  fabric.receive(peer, {0, {incoming->data(), incoming->size()}},
                 [incoming, arrived](const std::string& error) {
                   if (error.empty()) arrived->set();
                 });
  fabric.send(self, peer, {0, {outgoing->data(), outgoing->size()}},
              [outgoing](const std::string& /*error*/) {});
  return arrived;
}

class UcxSetUp : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (!Fabric::is_built()) GTEST_SKIP() << "gradwire was built without UCX";
    for (auto* fabric : {&a, &b, &c}) *fabric = Fabric::open("127.0.0.1");
  }

  /// Whether probes cross between `fabric` and `c`.
  bool can_connect(Fabric& fabric, PeerId id) const {
    const std::string address = expect(fabric, 2).address;
    const auto here = probe(fabric, id, 2, expect(*c, id).address);
    return happens(*probe(*c, 2, id, address)) && happens(*here);
  }

  const UcxTransports transports{GetParam()};
  std::unique_ptr<Fabric> a;
  std::unique_ptr<Fabric> b;
  std::unique_ptr<Fabric> c;
};

TEST_P(UcxSetUp, ThatAPeerResumesAfterItWasGivenUpHarmsNeither) {
  const std::string of_a = expect(*a, 1).address;
  const std::string of_b = expect(*b, 0).address;
  std::optional<Stall> stall(std::in_place, *b);
  probe(*a, 0, 1, of_b);
  settle(*a);
  a->disconnect(1);
  settle(*a);
  probe(*b, 1, 0, of_a);
  stall.reset();
  settle(*a, kTimeToClose);
  EXPECT_TRUE(can_connect(*a, 0));
  EXPECT_TRUE(can_connect(*b, 1));
}

TEST_P(UcxSetUp, ThatManyPeersNeverFinishFreesTheOldestProbes) {
  const std::string of_b = expect(*b, 0).address;
  const Stall stall(*b);
  std::vector<std::weak_ptr<void>> held;
  for (PeerId peer = 3; peer < 3 + 65; ++peer) {
    const auto bytes = std::make_shared<std::string>(kProbeBytes, '\0');
    held.push_back(bytes);
    ASSERT_EQ(expect(*a, peer).error, "");
    ASSERT_EQ(connect(*a, peer, of_b), "");
    a->send(0, peer, {0, *bytes}, [bytes](const std::string& /*error*/) {});
    a->disconnect(peer);
  }
  EXPECT_TRUE(eventually([&] { return held.front().expired(); }));
  EXPECT_TRUE(can_connect(*a, 0));
  a->stop();  // before the stall ends, since one address has stood for all these peers
}

INSTANTIATE_TEST_SUITE_P(Transports, UcxSetUp, testing::Values("posix,cma", "tcp"));

/// Over TCP, UCX 1.13 itself can abort here, as docs/guide/ucx.md says.
class UcxSetUpInSharedMemory : public UcxSetUp {};

TEST_P(UcxSetUpInSharedMemory, ThatAPeerResumesAfterTheOtherHasStoppedHarmsNeither) {
  const std::string of_a = expect(*a, 1).address;
  const std::string of_b = expect(*b, 0).address;
  probe(*b, 1, 0, of_a);
  settle(*b);
  std::optional<Stall> stall(std::in_place, *b);
  probe(*a, 0, 1, of_b);
  settle(*a);
  a->stop();
  stall.reset();
  EXPECT_TRUE(can_connect(*b, 1));
}

INSTANTIATE_TEST_SUITE_P(, UcxSetUpInSharedMemory, testing::Values("posix,cma"));

class UcxLocalPeers : public testing::Test {
 protected:
  void SetUp() override {
    if (!Fabric::is_built()) GTEST_SKIP() << "gradwire was built without UCX";
    a = Fabric::open("127.0.0.1");
    b = Fabric::open("127.0.0.1");
  }

  /// What `b` is told when it connects after new files have taken every free descriptor number.
  std::string connect_late(const std::string& address) const {
    const Folder folder;
    std::vector<std::ofstream> logs(128);
    for (std::ofstream& log : logs) log.open(folder.file("log"));
    std::string error = connect(*b, 0, address);
    EXPECT_EQ(std::filesystem::file_size(folder.file("log")), 0);
    return error;
  }

  const UcxTransports transports{"posix,cma"};
  std::unique_ptr<Fabric> a;
  std::unique_ptr<Fabric> b;
};

TEST_F(UcxLocalPeers, OneThatConnectsAfterItWasGivenUpMapsNoOtherFile) {
  ASSERT_EQ(expect(*b, 0).error, "");
  const std::string address = expect(*a, 1).address;
  a->disconnect(1);
  settle(*a, kTimeToClose);
  EXPECT_EQ(connect_late(address), "");
}

TEST_F(UcxLocalPeers, OneThatConnectsAfterTheOtherHasStoppedMapsNoOtherFile) {
  ASSERT_EQ(expect(*b, 0).error, "");
  const std::string address = expect(*a, 1).address;
  a->stop();
  EXPECT_NE(connect_late(address), "");
}

TEST_F(UcxLocalPeers, OneThatConnectsAfterItsUcpWorkerMadeRoomMapsNoOtherFile) {
  ASSERT_EQ(expect(*b, 0).error, "");
  const std::string address = expect(*a, 1).address;
  for (PeerId peer = 1; peer <= 9; ++peer) {
    ASSERT_EQ(expect(*a, peer).error, "");
    a->disconnect(peer);
  }
  settle(*a);
  EXPECT_NE(connect_late(address), "");
}

TEST_F(UcxLocalPeers, ThoseThatNeverConnectCostNoMoreThanEight) {
  const size_t before = open_segments();
  ASSERT_EQ(expect(*a, 1).error, "");
  const size_t each = open_segments() - before;
  ASSERT_GT(each, 0);
  a->disconnect(1);
  for (PeerId peer = 2; peer <= 12; ++peer) {
    ASSERT_EQ(expect(*a, peer).error, "");
    a->disconnect(peer);
  }
  settle(*a, kTimeToClose);
  EXPECT_EQ(open_segments() - before, 8 * each);
}

TEST_F(UcxLocalPeers, OneThatGotNoUcpWorkerIsNotServedByTheCommonOne) {
  const std::string address = expect(*b, 0).address;
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit none{0, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  const Answer refusal = expect(*a, 1);
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);

  EXPECT_EQ(refusal.address, "");
  EXPECT_NE(refusal.error.find("Too many open files"), std::string::npos) << refusal.error;
  EXPECT_EQ(connect(*a, 1, address), refusal.error);
}

}  // namespace
}  // namespace gradwire::test
