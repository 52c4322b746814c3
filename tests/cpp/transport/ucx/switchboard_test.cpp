// The mailboxes of peers on one machine, where setting up does not go through.
#include <sys/resource.h>

#include <fstream>
#include <future>

#include "support/folder.h"
#include "transport/endpoint.h"

namespace gradwire::test {
namespace {

using ucx::Fabric;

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

class UcxNeighbours : public testing::Test {
 protected:
  static constexpr Duration kTimeToClose = std::chrono::seconds(1);

  void SetUp() override {
    if (!Fabric::is_built()) GTEST_SKIP() << "gradwire was built without UCX";
    a = Fabric::open("127.0.0.1");
    b = Fabric::open("127.0.0.1");
  }

  const UcxTransports transports{"posix,cma"};
  std::unique_ptr<Fabric> a;
  std::unique_ptr<Fabric> b;
};

TEST_F(UcxNeighbours, OneThatConnectsAfterItWasGivenUpMapsNoOtherFile) {
  ASSERT_EQ(expect(*b, 0).error, "");
  const std::string address = expect(*a, 1).address;
  a->disconnect(1);
  settle(*a, kTimeToClose);

  const Folder folder;
  std::vector<std::ofstream> logs(32);  // they take every number that has come free
  for (std::ofstream& log : logs) log.open(folder.file("log"));
  EXPECT_EQ(connect(*b, 0, address), "");
  EXPECT_EQ(std::filesystem::file_size(folder.file("log")), 0);
}

TEST_F(UcxNeighbours, ThoseThatNeverConnectCostNoMoreThanEight) {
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

TEST_F(UcxNeighbours, OneThatGotNoMailboxIsNotServedByTheCommonOne) {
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
