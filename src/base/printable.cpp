#include "base/printable.h"

#include <array>
#include <bit>
#include <cstdint>

namespace gradwire {
namespace {

/// The bytes of the character that `text` starts with; 0 if it is invalid or a control character.
size_t printable_length(std::string_view text) {
  // By length. Anything lower has a shorter form, or is a control character.
  constexpr std::array<uint32_t, 5> kLowest = {0, 0, 0xa0, 0x800, 0x10000};
  const auto first = static_cast<uint8_t>(text[0]);
  if (first < 0x80) return first >= 0x20 && first != 0x7f ? 1 : 0;
  const auto length = static_cast<size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t point = first & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    point = point << 6 | (next & 0x3f);
  }
  const bool surrogate = point >= 0xd800 && point <= 0xdfff;
  return point >= kLowest[length] && point <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text.append({kDigits[byte >> 4], kDigits[byte & 15]});
  return text;
}

std::string printable(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    if (const size_t length = printable_length(text)) {
      result += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      result.append("\\x").append(to_hex(text.substr(0, 1)));
      text.remove_prefix(1);
    }
  }
  return result;
}

}  // namespace gradwire
