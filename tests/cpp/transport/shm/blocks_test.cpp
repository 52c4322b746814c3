#include "transport/shm/blocks.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "support/sockets.h"
#include "transport/endpoint.h"

namespace gradwire::test {
namespace {

constexpr size_t kBlobBytes = 2 * limits::kMiB;

/// Lowers a soft resource limit while it lives.
class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t most) : resource_(resource) {
    getrlimit(resource_, &before_);
    const rlimit lowered{most, before_.rlim_max};
    EXPECT_EQ(setrlimit(resource_, &lowered), 0);
  }
  LoweredLimit(const LoweredLimit&) = delete;
  LoweredLimit& operator=(const LoweredLimit&) = delete;
  ~LoweredLimit() { setrlimit(resource_, &before_); }

 private:
  const int resource_;
  rlimit before_{};
};

size_t address_space_in_use() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

/// Takes all of the process's budget for blocks of `size`.
std::vector<CacheQuota> spend_budget(size_t size) {
  std::vector<CacheQuota> taken;
  for (size_t count = size_t{1} << 31; count > 0; count /= 2) {
    if (auto quota = CacheQuota::acquire(size, count)) taken.push_back(std::move(*quota));
  }
  return taken;
}

/// The two ends of a link's blocks, with no thread.
class SharedBlocks : public testing::Test {
 protected:
  Blob transfer(const std::string& bytes) {
    return receiver.read_block(sender.write_block(bytes), bytes.size()).value();
  }

  /// Forks. The child runs `check` once the parent has run `meanwhile`. Returns its wait status.
  int in_child(const std::function<void()>& meanwhile, const std::function<bool()>& check) {
    std::array<int, 2> go{};
    EXPECT_EQ(pipe(go.data()), 0);
    const pid_t child = fork();
    close(go[child == 0 ? 1 : 0]);
    if (char byte = 0; child == 0) _exit(read(go[0], &byte, 1) == 0 && check() ? 0 : 1);
    meanwhile();
    close(go[1]);
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }

  const std::vector<Descriptor> sockets = socket_pair();
  ShmBlockWriter sender{sockets[0].get()};
  ShmBlockReader receiver{sockets[1].get()};
  const std::string bytes = pattern(kBlobBytes);
};

TEST_F(SharedBlocks, ParentAndChildDoNotSeeEachOthersWrites) {
  const Blob blob = transfer(bytes);
  for (int fork_number = 0; fork_number < 2; ++fork_number) {
    const std::string at_fork(blob.view());
    const auto childs_turn = [&] {
      const bool unchanged = blob.view() == at_fork;
      std::fill_n(blob.data(), blob.size(), 'c');
      return unchanged;
    };
    EXPECT_EQ(in_child([&] { ++blob.data()[0]; }, childs_turn), 0);
    EXPECT_EQ(blob.data()[0], fork_number + 1);
    EXPECT_TRUE(blob.view().substr(1) == bytes.substr(1));
  }
}

TEST_F(SharedBlocks, OneThatAChildHoldsIsNeverReusedButAnIdleOneIs) {
  Blob held = transfer(bytes);
  const char* idle = transfer(bytes).data();
  const std::string_view view = held.view();
  const auto send_more = [&] {
    held = {};
    const Blob first = transfer(pattern(kBlobBytes, 1));
    const Blob second = transfer(pattern(kBlobBytes, 2));
    EXPECT_EQ(first.data(), idle);
    EXPECT_TRUE(first.view() == pattern(kBlobBytes, 1) && second.view() == pattern(kBlobBytes, 2));
  };
  EXPECT_EQ(in_child(send_more, [&] { return view == bytes; }), 0);
}

TEST_F(SharedBlocks, AThreadThatWritesDuringAForkLosesNothing) {
  for (int round = 0; round < 20; ++round) {
    const Blob blob = transfer(std::string(kBlobBytes, '\0'));
    const std::span words(reinterpret_cast<uint64_t*>(blob.data()), kBlobBytes / sizeof(uint64_t));
    std::atomic<uint64_t> sweeps = 0;
    constexpr size_t kStride = 256;
    std::jthread writer([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++sweeps) {
        for (size_t i = 0; i < words.size(); i += kStride) ++words[i];
      }
    });
    while (sweeps == 0) std::this_thread::yield();
    EXPECT_EQ(in_child([] {}, [] { return true; }), 0);
    writer = {};
    for (size_t i = 0; i < words.size(); i += kStride) ASSERT_EQ(words[i], sweeps);
  }
}

TEST_F(SharedBlocks, AForkNeedsLessAddressSpaceThanTheBlobTakes) {
  const Blob blob = transfer(bytes);
  const auto childs_turn = [&] { return blob.view() == bytes && ++blob.data()[1] != 0; };
  const LoweredLimit limit(RLIMIT_AS, address_space_in_use() + kBlobBytes / 4);
  EXPECT_EQ(in_child([&] { blob.data()[kBlobBytes - 1] ^= 1; }, childs_turn), 0);
  EXPECT_EQ(blob.data()[1], bytes[1]);
}

TEST_F(SharedBlocks, AForkWithNoAddressSpaceLeavesTheChildWithoutTheBlobInsteadOfSharingIt) {
  const Blob blob = transfer(bytes);
  {
    const LoweredLimit limit(RLIMIT_AS, address_space_in_use());
    const auto crash = [&] {
      std::signal(SIGSEGV, SIG_DFL);  // a sanitizer's handler would hang for want of memory
      return ++blob.data()[1] != 0;
    };
    EXPECT_NE(in_child([] {}, crash), 0);
  }
  EXPECT_TRUE(blob.view() == bytes);
  EXPECT_EQ(in_child([] {}, [&] { return blob.view() == bytes; }), 0);
}

TEST_F(SharedBlocks, TheBudgetIsTheProcessesAndSmallBlocksLeaveSomeToLargeOnes) {
  {
    const std::vector<CacheQuota> other_links = spend_budget(limits::kKiB);
    EXPECT_EQ(sender.write_block("small"), 0);
    EXPECT_TRUE(transfer(bytes).view() == bytes);
  }
  EXPECT_EQ(transfer("small").view(), "small");
}

TEST_F(SharedBlocks, AReceiverWithoutADescriptorGetsTheBytesFromTheSender) {
  const uint64_t block = sender.write_block(bytes);
  {
    const LoweredLimit limit(RLIMIT_NOFILE, 0);
    EXPECT_FALSE(receiver.read_block(block, bytes.size()));
  }
  EXPECT_TRUE(sender.reclaim_block(block, bytes.size()).view() == bytes);
  EXPECT_TRUE(throws<ProtocolError>("unknown block", [&] { sender.reclaim_block(block, 1); }));
  EXPECT_EQ(sender.write_block(bytes), 0);
  sender.trim();
  EXPECT_TRUE(transfer(bytes).view() == bytes);
}

TEST_F(SharedBlocks, IdleBlocksAndPagesGiveWayToAnAllocation) {
  constexpr size_t kLarge = 16 * limits::kMiB;
  const auto pages = std::make_shared<PagePool>();
  const Blob held = transfer(bytes);
  transfer(pattern(kLarge));
  pages->allocate(kLarge);
#ifdef __SANITIZE_THREAD__
  constexpr size_t kIdle = 2 * kLarge;  // both ends share one mapping
#else
  constexpr size_t kIdle = 3 * kLarge;  // of the sender, the receiver and the pool
#endif
  const LoweredLimit limit(RLIMIT_AS, address_space_in_use() + kLarge / 4);
  EXPECT_EQ(pages->allocate(kIdle).size(), kIdle);
  EXPECT_TRUE(held.view() == bytes);
}

TEST_F(SharedBlocks, CachesLeaveMostOfALimitedAddressSpaceAlone) {
  constexpr size_t kRoom = 64 * limits::kMiB;
  const auto pages = std::make_shared<PagePool>();
  const size_t before = address_space_in_use();
  const LoweredLimit limit(RLIMIT_AS, before + kRoom);
  for (size_t size = limits::kMiB; size < kRoom / 2; size += limits::kMiB) {
    pages->allocate(size);
    ASSERT_LE(address_space_in_use(), before + kRoom / 3);
  }
}

TEST(SharedMemoryLink, StreamsTheBlobsThatItsReceiverCannotMap) {
  Endpoint sender(0, "shm");
  Endpoint receiver(1, "shm");
  const std::shared_ptr<Link> link = sender.network.connect(1, receiver.network.address());
  send(*link, "pause");
  ASSERT_TRUE(happens(receiver.paused));
  const std::vector<std::string> blobs{pattern(kBlobBytes, 1), "inline", pattern(40'000, 2),
                                       pattern(2 * kBlobBytes, 3)};
  send(*link, "first", {blobs[0], blobs[1], blobs[2]});
  const std::vector<CacheQuota> other_links = spend_budget(kBlobBytes);
  send(*link, "second", {blobs[3]});
  receiver.resume.set();

  for (int count = 0; count < 2; ++count) {
    const Frame frame = receiver.next();
    ASSERT_EQ(frame.blobs.size(), frame.head == "first" ? 3 : 1);
    for (size_t i = 0; i < frame.blobs.size(); ++i) {
      EXPECT_TRUE(frame.blobs[i].view() == blobs[frame.head == "first" ? i : 3]);
    }
  }
  EXPECT_TRUE(eventually([&] { return receiver.accepted->bytes_received() > 3 * kBlobBytes; }));
  EXPECT_FALSE(sender.closed.is_set() || receiver.closed.is_set());
}

}  // namespace
}  // namespace gradwire::test
