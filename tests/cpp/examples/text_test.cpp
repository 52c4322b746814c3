#include "split_rnn/text.h"

#include <fstream>

#include "support/checks.h"
#include "support/folder.h"

namespace gradwire::test {
namespace {

using namespace std::string_literals;

std::vector<int64_t> words_of(const std::string& bytes) {
  const Folder folder;
  std::ofstream(folder.file("text"), std::ios::binary) << bytes;
  return split_rnn::read_text(folder.file("text"), 3).words;
}

TEST(SplitRnnText, AByteOrderMarkAndLineEndsDoNotChangeTheWords) {
  const std::vector<int64_t> expected{1, 2, 3, 1};
  EXPECT_EQ(words_of("A,\n\xC3\xA9 a"), expected);
  EXPECT_EQ(words_of("\xEF\xBB\xBF\x41,\r\n\xC3\xA9 a"), expected);
}

TEST(SplitRnnText, AnUnusableFileIsRefusedWithTheReason) {
  using Refusal = std::runtime_error;
  const Folder folder;
  EXPECT_TRUE(throws<Refusal>("no such file", [&] { split_rnn::read_text(folder.file("x"), 3); }));
  EXPECT_TRUE(throws<Refusal>("is a folder", [&] { split_rnn::read_text(folder.file(""), 3); }));
  EXPECT_TRUE(throws<Refusal>("it is empty", [] { words_of(""); }));
  EXPECT_TRUE(throws<Refusal>("it has 2 words", [] { words_of("too short"); }));
  EXPECT_TRUE(throws<Refusal>("not text", [] { words_of("a b\0c d"s); }));
  EXPECT_TRUE(throws<Refusal>("in UTF-8; save it", [] { words_of("\xFF\xFEx\0 \0y\0"s); }));
}

}  // namespace
}  // namespace gradwire::test
