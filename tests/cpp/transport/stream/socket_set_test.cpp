#include "transport/stream/socket_set.h"

#include <sys/eventfd.h>

#include "support/checks.h"

namespace gradwire::test {
namespace {

class Sockets : public testing::Test {
 protected:
  /// One message has arrived, so the set is worth polling.
  void SetUp() override {
    loop.post([this] {
      sockets.start(loop);
      sockets.add(signal.get(), [this] {
        eventfd_t count = 0;
        if (eventfd_read(signal.get(), &count) != 0) return;
        reader = std::this_thread::get_id();
        was_read.set();
      });
    });
    arrive();
    ASSERT_TRUE(happens(was_read));
    loop.post([this] { idle.set(); });
    ASSERT_TRUE(happens(idle));
    was_read.reset();
  }
  ~Sockets() override {
    loop.stop([this] { sockets.stop(); });
  }

  void arrive() { eventfd_write(signal.get(), 1); }

  const Descriptor signal = Descriptor::open([] { return eventfd(0, EFD_NONBLOCK); });
  Event idle;
  Event was_read;
  std::thread::id reader;
  SocketSet sockets;
  EventLoop loop;
};

TEST_F(Sockets, APollingThreadReadsInPlaceOfTheIoThread) {
  sockets.begin_polling();
  EXPECT_FALSE(sockets.poll());
  arrive();
  EXPECT_TRUE(sockets.poll());
  sockets.end_polling();
  ASSERT_TRUE(happens(was_read));
  EXPECT_EQ(reader, std::this_thread::get_id());
}

TEST_F(Sockets, TheIoThreadReadsWhatTheLastPollerLeft) {
  sockets.begin_polling();
  sockets.begin_polling();
  arrive();
  sockets.end_polling();
  sockets.end_polling();
  ASSERT_TRUE(happens(was_read));
  EXPECT_NE(reader, std::this_thread::get_id());
}

}  // namespace
}  // namespace gradwire::test
