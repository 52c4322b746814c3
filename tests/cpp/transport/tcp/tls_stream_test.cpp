#include "transport/tcp/tls_stream.h"

#include <gtest/gtest.h>

#include <cstdlib>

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

}  // namespace
}  // namespace gradwire::test
