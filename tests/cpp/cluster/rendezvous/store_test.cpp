#include "cluster/rendezvous/store.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/bytes.h"
#include "os/socket.h"
#include "support/checks.h"

namespace gradwire::test {
namespace {

/// In c10d's own protocol: its greeting, then `count` requests that each add one to "count".
std::string additions(int count) {
  constexpr uint8_t kValidate = 0;
  constexpr uint32_t kMagic = 0x3C85F7CE;
  constexpr uint8_t kAdd = 4;
  const std::string key = "/gradwire/count";
  std::string bytes = Writer().put(kValidate).put(kMagic).take();
  for (int i = 0; i < count; ++i) {
    bytes += Writer().put(kAdd).put(uint64_t{key.size()}).take();
    bytes += key;
    bytes += Writer().put(int64_t{1}).take();
  }
  return bytes;
}

TEST(StoreServer, OutlivesAClientThatLeavesBeforeItsAnswers) {
  RendezvousConfig config;
  config.host = "127.0.0.1";
  config.port = port_of(listen_tcp(config.host, 0));
  const auto store = Store::open(config, Clock::now() + kWaitLimit, [] {});
  ASSERT_TRUE(store->is_server());
  {
    const Descriptor client = connect_tcp(config.host, config.port);
    pollfd connected{client.get(), POLLOUT, 0};
    ASSERT_EQ(poll(&connected, 1, -1), 1);
    // With MSG_MORE they leave at the close, so that no answer can come before it.
    const std::string requests = additions(100);
    ASSERT_EQ(::send(client.get(), requests.data(), requests.size(), MSG_MORE),
              std::ssize(requests));
  }
  EXPECT_TRUE(eventually([&] { return store->add("count", 0) > 1; }));
}

}  // namespace
}  // namespace gradwire::test
