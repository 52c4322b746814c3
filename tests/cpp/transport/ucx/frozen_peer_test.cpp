// A sender takes a slot in the receiver's queue in shared memory, and then fills it. If it is
// stopped or killed between the two, nothing behind that slot is ever read.
#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "transport/endpoint.h"

namespace gradwire::test {
namespace {

using ucx::Fabric;

/// Memory that stops whichever thread reads it, until `unblock`. One at a time.
class BlockingPage {
 public:
  static constexpr size_t kSize = 1024;  // so small that UCX copies it into the slot

  BlockingPage() {
    touched = unblocked = false;
    struct sigaction action {};
    action.sa_handler = [](int /*signal*/) {
      touched = true;
      while (!unblocked) std::this_thread::yield();
    };
    sigaction(SIGSEGV, &action, &before_);
  }
  BlockingPage(const BlockingPage&) = delete;
  BlockingPage& operator=(const BlockingPage&) = delete;
  ~BlockingPage() {
    sigaction(SIGSEGV, &before_, nullptr);
    munmap(page_, kSize);
  }

  std::span<char> bytes() const { return {static_cast<char*>(page_), kSize}; }

  void unblock() const {
    mprotect(page_, kSize, PROT_READ);
    unblocked = true;
  }

  static inline std::atomic<bool> touched;

 private:
  static inline std::atomic<bool> unblocked;

  void* const page_ = mmap(nullptr, kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  struct sigaction before_ {};
};

TEST(UcxSharedMemory, CarriesOthersTensorsWhileOneSenderIsFrozenInMidWrite) {
  if (!Fabric::is_built()) GTEST_SKIP() << "gradwire was built without UCX";
  const UcxTransports transports("posix,cma");
  Endpoint receiver(0, "tcp", Fabric::open("127.0.0.1"));
  Endpoint healthy(1, "tcp", Fabric::open("127.0.0.1"));
  std::unique_ptr<Fabric> opened = Fabric::open("127.0.0.1");
  Fabric& fabric = *opened;
  Endpoint frozen(2, "tcp", std::move(opened));
  const auto link = healthy.network.connect(0, receiver.network.address());
  ASSERT_TRUE(ucx_comes_up(*link));
  ASSERT_TRUE(ucx_comes_up(*frozen.network.connect(0, receiver.network.address())));

  const BlockingPage page;
  Event sent;
  fabric.send(2, 0, {1, page.bytes()}, [&](const std::string& /*error*/) { sent.set(); });
  EXPECT_TRUE(eventually([] { return BlockingPage::touched.load(); }));
  const std::string large = pattern(limits::kMiB);
  send(*link, "large", {large});
  EXPECT_TRUE(eventually([&] { return receiver.has_frames(); }));
  page.unblock();
  ASSERT_TRUE(happens(sent));
  EXPECT_TRUE(receiver.next().blobs.at(0).view() == large);
}

}  // namespace
}  // namespace gradwire::test
