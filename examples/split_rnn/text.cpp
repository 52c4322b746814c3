#include "text.h"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace split_rnn {
namespace {

constexpr size_t kLargestVocabulary = 2000;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Words in lower case, and each punctuation mark by itself.
std::vector<std::string> split(const std::string& text) {
  std::string spaced;
  for (const unsigned char byte : text) {
    const auto lower = static_cast<char>(std::tolower(byte));
    spaced +=
        std::ispunct(byte) != 0 && byte != '\'' ? std::string{' ', lower, ' '} : std::string{lower};
  }
  std::istringstream in(spaced);
  std::vector<std::string> words;
  for (std::string word; in >> word;) words.push_back(word);
  return words;
}

Text number(const std::vector<std::string>& words) {
  std::map<std::string, size_t> counts;
  for (const std::string& word : words) ++counts[word];
  std::vector<std::pair<std::string, size_t>> ranking(counts.begin(), counts.end());
  std::ranges::stable_sort(ranking, std::greater(), [](const auto& each) { return each.second; });
  ranking.resize(std::min(ranking.size(), kLargestVocabulary - 1));

  Text text{.words = {}, .vocabulary_size = 1};
  std::map<std::string, int64_t> numbers;
  for (const auto& [word, count] : ranking) numbers[word] = text.vocabulary_size++;
  for (const std::string& word : words) text.words.push_back(numbers[word]);
  return text;
}

}  // namespace

Text read_text(const std::filesystem::path& path, size_t fewest_words) {
  const auto refuse = [&](const std::string& why) {
    throw std::runtime_error("cannot train on '" + path.string() + "': " + why);
  };
  if (!std::filesystem::exists(path)) refuse("there is no such file");
  if (std::filesystem::is_directory(path)) refuse("it is a folder");
  const std::ifstream file(path, std::ios::binary);
  if (!file) refuse("it cannot be read");
  std::ostringstream bytes;
  bytes << file.rdbuf();

  std::string text = bytes.str();
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.find('\0') != std::string::npos) refuse("it is not text in UTF-8; save it as that");
  const std::vector<std::string> words = split(text);
  if (words.empty()) refuse("it is empty");
  if (words.size() < fewest_words) {
    refuse("it has " + std::to_string(words.size()) + " words, and training needs " +
           std::to_string(fewest_words));
  }
  return number(words);
}

}  // namespace split_rnn
