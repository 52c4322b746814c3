#pragma once

#include <string>
#include <string_view>

namespace gradwire {

/// Two lower-case digits for each byte.
std::string to_hex(std::string_view bytes);

/// `text` as one line of valid UTF-8. Each byte of a control character, and each that is not UTF-8,
/// becomes `\xNN`.
std::string printable(std::string_view text);

}  // namespace gradwire
