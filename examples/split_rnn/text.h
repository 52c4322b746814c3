#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace split_rnn {

/// A text as numbers. The most frequent words have one each, and all the others share 0.
struct Text {
  std::vector<int64_t> words;
  int64_t vocabulary_size = 0;
};

/// Reads a file in UTF-8. Throws an error that says what is wrong.
Text read_text(const std::filesystem::path& path, size_t fewest_words);

}  // namespace split_rnn
