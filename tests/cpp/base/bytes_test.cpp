#include "base/bytes.h"

#include "support/checks.h"

namespace gradwire::test {
namespace {

enum class Colour : uint8_t { kRed, kGreen };

TEST(Bytes, AReaderGetsWhatWasPutAndRefusesEveryTruncation) {
  const std::vector<int16_t> list{1, -2};
  const std::string bytes = Writer().put(int64_t{-5}).put("text").put(list).put(true).take();
  const auto read_all = [&](std::string_view part) {
    Reader in(part);
    return in.get<int64_t>() == -5 && in.get_text() == "text" && in.get_list<int16_t>() == list &&
           in.get<bool>() && in.at_end();
  };
  EXPECT_TRUE(read_all(bytes));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(read_all(bytes.substr(0, size)), ProtocolError) << size;
  }
}

TEST(Bytes, AReaderRefusesAnImpossibleCountOrEnumerator) {
  EXPECT_TRUE(throws<ProtocolError>("longer than its message",
                                    [] { Reader("\xff\xff\xff\xff").get_list<int64_t>(); }));
  EXPECT_EQ(Reader("\x01").get_enum(Colour::kGreen), Colour::kGreen);
  EXPECT_THROW(Reader("\x02").get_enum(Colour::kGreen), ProtocolError);
}

}  // namespace
}  // namespace gradwire::test
