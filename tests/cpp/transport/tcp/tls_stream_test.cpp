#include "transport/tcp/tls_stream.h"

#include <openssl/ssl.h>

#include <cstdlib>

#include "support/sockets.h"
#include "transport/endpoint.h"

namespace gradwire::test {
namespace {

void set_up_tls() {
  const TlsContext context(Key("a key for this test", ""));
}

/// Handlers run last to first, so this one follows any that the first use of OpenSSL adds.
[[noreturn]] void use_tls_before_and_during_exit() {
  std::atexit([] {
    set_up_tls();
    std::_Exit(0);
  });
  set_up_tls();
  std::exit(1);  // NOLINT(concurrency-mt-unsafe): no other thread exits
}

TEST(Tls, StillWorksWhileTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a fresh process
  EXPECT_EXIT(use_tls_before_and_during_exit(), testing::ExitedWithCode(0), "");
}

/// Two streams that have proved the key to each other, and renew it every 20 records.
class TlsPair : public testing::Test {
 protected:
  static constexpr uint64_t kRecordsPerKey = 20;

  void SetUp() override {
    SSL_CTX_set_msg_callback(context.get(), count);
    SSL_CTX_set_msg_callback_arg(context.get(), this);
    std::vector<Descriptor> sockets = socket_pair();
    dialer.emplace(context, std::make_unique<SocketStream>(std::move(sockets[0])), Side::kDialer);
    acceptor.emplace(context, std::make_unique<SocketStream>(std::move(sockets[1])),
                     Side::kAcceptor);
    for (bool done = false; !done;) {
      done = dialer->handshake() && dialer->flush();
      dialer->flush();
      done = acceptor->handshake() && done;
      acceptor->flush();
    }
    records = 0;
    std::array<char, 1> none{};
    ASSERT_EQ(acceptor->read(none), 0);  // after the handshake's short read, it would not look
  }

  static void count(int sent, int /*version*/, int type, const void* bytes, size_t /*size*/,
                    SSL* /*ssl*/, void* test) {
    if (sent == 0) return;
    auto& self = *static_cast<TlsPair*>(test);
    if (type == SSL3_RT_HEADER) ++self.records;
    if (type == SSL3_RT_HANDSHAKE && *static_cast<const char*>(bytes) == SSL3_MT_KEY_UPDATE) {
      self.records_by_key.push_back(std::exchange(self.records, 0));
    }
  }

  /// What arrives when the dialer writes the two parts.
  std::string carry(std::string_view first, std::string_view second) {
    std::string arrived(first.size() + second.size(), '?');
    for (std::span<char> rest = arrived; !rest.empty();) {
      const size_t size = dialer->write(first, second);
      const size_t of_first = std::min(size, first.size());
      first.remove_prefix(of_first);
      second.remove_prefix(size - of_first);
      rest = rest.subspan(acceptor->read(rest));
    }
    return arrived;
  }

  const TlsContext context{Key("a key for this test", ""), kRecordsPerKey};
  std::optional<TlsStream> dialer;
  std::optional<TlsStream> acceptor;
  uint64_t records = 0;
  std::vector<uint64_t> records_by_key;
};

TEST_F(TlsPair, RenewsTheKeyBeforeItsLimitAndLosesNoByte) {
  for (size_t size = 1; size < 2 * limits::kMiB; size += size / 2 + 1) {
    const std::string first = pattern(size % 300'000, 1);
    const std::string second = pattern(size, 2);
    ASSERT_TRUE(carry(first, second) == first + second) << size;
  }
  ASSERT_GT(records_by_key.size(), 10);
  // The record that announces the next key is the last under the old one.
  EXPECT_LE(std::ranges::max(records_by_key), kRecordsPerKey + 1);
  EXPECT_LE(records, kRecordsPerKey);
}

TEST_F(TlsPair, GivesTheLastBytesBeforeTheEnd) {
  ASSERT_EQ(dialer->write("last ", "words"), 10);
  EXPECT_EQ(records, 1);
  dialer.reset();
  std::string arrived(100, '?');
  const size_t size = acceptor->read(arrived);
  EXPECT_EQ(arrived.substr(0, size), "last words");
  EXPECT_TRUE(throws<IoError>("closed", [&] { acceptor->read(arrived); }));
}

}  // namespace
}  // namespace gradwire::test
