#include "os/descriptor_passing.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace gradwire {
namespace {

constexpr size_t kMaxDescriptors = 4;

/// A `msghdr` with room for descriptors.
struct ControlMessage {
  ControlMessage(const char* data, size_t size) : part{const_cast<char*>(data), size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool send_descriptors(int socket, std::string_view bytes, std::span<const int> descriptors) {
  ControlMessage message(bytes.data(), bytes.size());
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(descriptors.size_bytes());
  std::copy_n(reinterpret_cast<const unsigned char*>(descriptors.data()), descriptors.size_bytes(),
              CMSG_DATA(control));
  message.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size_bytes());
  if (sendmsg(socket, &message.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EAGAIN || errno == ETOOMANYREFS) return false;
  throw_errno("cannot send");
}

std::optional<std::vector<Descriptor>> receive_descriptors(int socket, std::span<char> bytes) {
  ControlMessage message(bytes.data(), bytes.size());
  ssize_t received = 0;
  std::vector<Descriptor> descriptors = Descriptor::open_many([&] {
    std::vector<int> numbers;
    received = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
    const cmsghdr* control = received > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
    if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
      numbers.resize((control->cmsg_len - CMSG_LEN(0)) / sizeof(int));
      std::copy_n(CMSG_DATA(control), numbers.size() * sizeof(int),
                  reinterpret_cast<unsigned char*>(numbers.data()));
    }
    return numbers;
  });
  if (received < 0 && errno == EAGAIN) return std::nullopt;
  if (received != static_cast<ssize_t>(bytes.size())) throw IoError("its connection closed");
  return descriptors;
}

}  // namespace gradwire
