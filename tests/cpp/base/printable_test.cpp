#include "base/printable.h"

#include <gtest/gtest.h>

namespace gradwire {
namespace {

using namespace std::string_view_literals;

TEST(Printable, KeepsTextAndEscapesControlsAndWhatIsNotUtf8) {
  EXPECT_EQ(printable("a \"\\é€😀"), "a \"\\é€😀");
  EXPECT_EQ(printable("\0\n\x1b\x7f"sv), R"(\x00\x0a\x1b\x7f)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");                  // a terminal's CSI
  EXPECT_EQ(printable("\xc0\xa2"), R"(\xc0\xa2)");                  // a quote, in too long a form
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // a surrogate
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // beyond Unicode
  EXPECT_EQ(printable("\xe2\x82z\xff\xe2"), R"(\xe2\x82z\xff\xe2)");
}

}  // namespace
}  // namespace gradwire
