#pragma once

#include <vector>

#include "os/descriptor.h"
#include "transport/stream/stream.h"

namespace gradwire {

/// A Stream over a connected socket, with a read buffer so that a small frame costs one system
/// call.
class SocketStream final : public Stream {
 public:
  explicit SocketStream(Descriptor socket);

  size_t read(std::span<char> into) override;
  size_t write(std::string_view first, std::string_view second) override;
  std::string_view kind() const override { return "tcp"; }
  int socket() const override { return socket_.get(); }

  Descriptor release() { return std::move(socket_); }

 private:
  size_t receive(std::span<char> into);

  Descriptor socket_;

  // The reader's alone.
  std::vector<char> buffer_;
  std::span<const char> unread_;
  bool drained_ = false;
};

}  // namespace gradwire
