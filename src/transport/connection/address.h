#pragma once

#include <string>

#include "base/bytes.h"

namespace gradwire {

/// Where a worker's SocketNetwork listens.
struct SocketNetworkAddress {
  /// Empty for the master's host.
  std::string host;
  uint16_t port = 0;
  /// Random, and so tells this worker from any other that has had its port.
  std::string token;
  bool shared_memory = false;
  /// Another address of the same host, for peers that `host` does not lead there. May be empty.
  std::string second_host = {};

  std::string encode() const {
    return Writer().put(host).put(port).put(token).put(shared_memory).put(second_host).take();
  }
  static SocketNetworkAddress decode(std::string_view bytes) {
    Reader in(bytes);
    return {std::string(in.get_text()), in.get<uint16_t>(), std::string(in.get_text()),
            in.get<bool>(), std::string(in.get_text())};
  }
  /// The name of its Unix socket.
  std::string local_name() const;
};

}  // namespace gradwire
