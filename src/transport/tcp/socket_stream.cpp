#include "transport/tcp/socket_stream.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/limits.h"

namespace gradwire {
namespace {

/// The buffer doubles whenever the socket has filled it, from this size to the next.
constexpr size_t kBufferBytes = 64 * limits::kKiB;
constexpr size_t kLargestBuffer = 256 * limits::kKiB;

}  // namespace

SocketStream::SocketStream(Descriptor socket) : socket_(std::move(socket)), buffer_(kBufferBytes) {}

size_t SocketStream::read(std::span<char> into) {
  if (unread_.empty()) {
    if (into.size() >= kBufferBytes / 2) return receive(into);
    const size_t received = receive(buffer_);
    if (received == buffer_.size() && received < kLargestBuffer) buffer_.resize(2 * received);
    unread_ = std::span(buffer_).first(received);
  }
  const size_t size = std::min(into.size(), unread_.size());
  std::copy_n(unread_.begin(), size, into.begin());
  unread_ = unread_.subspan(size);
  return size;
}

size_t SocketStream::receive(std::span<char> into) {
  // After a short read there is nothing more, so spare the call that would say so. Should more
  // have come since, the socket is readable and the I/O thread comes back.
  if (std::exchange(drained_, false)) return 0;
  const ssize_t size = recv(socket_.get(), into.data(), into.size(), 0);
  if (size == 0) throw IoError("its connection closed");
  if (size < 0) {
    if (errno == EAGAIN) return 0;
    throw_errno("its connection broke");
  }
  drained_ = static_cast<size_t>(size) < into.size();
  return static_cast<size_t>(size);
}

size_t SocketStream::write(std::string_view first, std::string_view second) {
  std::array<iovec, 2> parts{{{const_cast<char*>(first.data()), first.size()},
                              {const_cast<char*>(second.data()), second.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t size = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  if (size >= 0) return static_cast<size_t>(size);
  if (errno == EAGAIN) return 0;
  throw_errno("its connection broke");
}

}  // namespace gradwire
