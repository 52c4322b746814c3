#include "transport/stream/stream_link.h"

#include <sys/eventfd.h>

#include "support/checks.h"

namespace gradwire::test {
namespace {

/// Always has more frames to read.
class EndlessStream final : public Stream {
 public:
  EndlessStream() {
    const RecordHeader header{RecordHeader::Kind::kFrame, 0, record_.size() - sizeof header};
    std::copy_n(reinterpret_cast<const char*>(&header), sizeof header, record_.begin());
  }

  size_t read(std::span<char> into) override {
    const size_t size = record_.copy(into.data(), into.size(), offset_);
    offset_ = (offset_ + size) % record_.size();
    return size;
  }
  size_t write(std::string_view /*first*/, std::string_view /*second*/) override { return 0; }
  std::string_view kind() const override { return "endless"; }
  int socket() const override { return never_readable_.get(); }

 private:
  const Descriptor never_readable_ = Descriptor::open([] { return eventfd(0, 0); });
  std::string record_ = std::string(4096, '\0');
  size_t offset_ = 0;
};

struct NullOwner final : StreamLink::Owner {
  void deliver(StreamLink& /*link*/, Frame /*frame*/) override {}
  void remove(StreamLink& /*link*/, const std::string& /*reason*/) override {}
  void dial_stripes(StreamLink& /*link*/, size_t /*count*/) override {}
};

TEST(StreamLink, AnEndlessStreamHoldsNoReaderAndLeavesTheIoThreadOneTurn) {
  NullOwner owner;
  const auto pages = std::make_shared<PagePool>();
  SocketSet sockets;
  StripePool stripes({0, 0});
  Event counted;
  uint64_t per_turn = 0;
  uint64_t total = 0;
  EventLoop loop;
  const auto link = std::make_shared<StreamLink>(1, owner, loop, sockets, *pages, stripes);
  loop.post([&] {
    link->attach(std::make_shared<EndlessStream>());  // reads once
    per_turn = link->bytes_received();
    link->read();
    link->read();
    loop.post([&] {
      total = link->bytes_received();
      counted.set();
    });
  });
  EXPECT_TRUE(happens(counted));
  loop.stop([&] { link->detach(); });
  EXPECT_GT(per_turn, 0);
  EXPECT_EQ(total, 4 * per_turn);
}

}  // namespace
}  // namespace gradwire::test
