#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "os/descriptor.h"

/// Passing descriptors over a non-blocking Unix socket. Errors are IoErrors.
namespace gradwire {

/// Sends a few bytes in one piece, with descriptors. False if there is no room now.
bool send_descriptors(int socket, std::string_view bytes, std::span<const int> descriptors);

/// Fills `bytes` with what one `send_descriptors` sent. Nothing if that has not arrived yet.
/// The list is short of the descriptors for which this process had no room.
std::optional<std::vector<Descriptor>> receive_descriptors(int socket, std::span<char> bytes);

}  // namespace gradwire
