#include "cluster/rendezvous/round.h"

#include <gtest/gtest.h>

#include <utility>

namespace gradwire::test {
namespace {

struct OneValue final : Store {
  explicit OneValue(std::string value) : value(std::move(value)) {}
  void append(const std::string& /*key*/, const std::string& /*bytes*/) override {}
  std::string get(const std::string& /*key*/) override { return value; }
  int64_t add(const std::string& /*key*/, int64_t /*amount*/) override { return 0; }
  bool is_server() const override { return false; }

  std::string value;
};

TEST(StoreCounters, AnyValueReadsAsANumberThatCanBeAddedTo) {
  const auto read = [](const char* text) {
    OneValue store(text);
    return read_counter(store, "tally");
  };
  EXPECT_EQ(read("12"), 12);
  EXPECT_EQ(read(""), 0);
  EXPECT_EQ(read("junk"), 0);
  EXPECT_EQ(read("-9223372036854775808"), 0);
  EXPECT_EQ(read("99999999999999999999"), 0);
  EXPECT_EQ(read("9223372036854775807"), INT64_MAX / 2);
}

}  // namespace
}  // namespace gradwire::test
