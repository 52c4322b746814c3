#include "transport/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <memory>

#include "base/text.h"

namespace gradwire {
namespace {

constexpr size_t kMaxDescriptors = 4;
constexpr int kIdleSeconds = 30;

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList look_up(const std::string& host, uint16_t port, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw IoError(concat("cannot resolve the host '", host, "': ", gai_strerror(code)));
  }
  return {found, freeaddrinfo};
}

SocketAddress tcp_address(const std::string& numeric_host, uint16_t port) {
  const AddressList found = look_up(numeric_host, port, AI_NUMERICHOST);
  SocketAddress address;
  address.size = found->ai_addrlen;
  std::memcpy(&address.storage, found->ai_addr, address.size);
  return address;
}

SocketAddress local_address(const std::string& name) {
  SocketAddress address;
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  const size_t length = name.copy(&local->sun_path[1], sizeof local->sun_path - 1);
  address.size = offsetof(sockaddr_un, sun_path) + 1 + length;
  return address;
}

SocketAddress own_address(const Descriptor& socket) {
  SocketAddress address;
  if (getsockname(socket.get(), address.get(), &address.size) != 0) throw_errno("getsockname");
  return address;
}

std::string host_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

Descriptor open_socket(const SocketAddress& address, int type = SOCK_STREAM) {
  Descriptor opened = Descriptor::open(
      [&] { return socket(address.storage.ss_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!opened) throw_errno("cannot open a socket");
  return opened;
}

void set_option(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

bool bind_and_listen(const Descriptor& socket, SocketAddress& address) {
  return bind(socket.get(), address.get(), address.size) == 0 &&
         listen(socket.get(), SOMAXCONN) == 0;
}

Descriptor connect_to(SocketAddress address, int type = SOCK_STREAM) {
  Descriptor socket = open_socket(address, type);
  if (connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    throw_errno("cannot connect");
  }
  return socket;
}

/// The address of the first interface that `wanted` accepts, IPv4 before IPv6.
std::optional<std::string> find_interface(const std::function<bool(const ifaddrs&)>& wanted) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == family && wanted(*each)) {
        return host_of(each->ifa_addr);
      }
    }
  }
  return std::nullopt;
}

/// A message with room for descriptors.
struct Parcel {
  Parcel(const char* data, size_t size) : part{const_cast<char*>(data), size} {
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

std::vector<std::string> resolve_host(const std::string& host) {
  std::vector<std::string> hosts;
  const AddressList found = look_up(host, 0, 0);
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    hosts.push_back(host_of(each->ai_addr));
  }
  return hosts;
}

bool is_loopback(const std::string& numeric_host) {
  return numeric_host.starts_with("127.") || numeric_host.starts_with("::ffff:127.") ||
         numeric_host == "::1";
}

std::string source_address_towards(const std::string& numeric_host) {
  return host_of(own_address(connect_to(tcp_address(numeric_host, 9), SOCK_DGRAM)).get());
}

std::string address_of_interface(const std::string& name) {
  if (auto host = find_interface([&](const ifaddrs& each) { return name == each.ifa_name; })) {
    return *host;
  }
  throw IoError(concat("there is no network interface '", name, "' with an address"));
}

std::string outward_address() {
  const auto leads_out = [](const ifaddrs& each) {
    const bool link_local = host_of(each.ifa_addr).starts_with("fe80:");
    return (each.ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING && !link_local;
  };
  return find_interface(leads_out).value_or("127.0.0.1");
}

Descriptor listen_tcp(const std::string& numeric_host, uint16_t port) {
  SocketAddress address = tcp_address(numeric_host, port);
  Descriptor socket = open_socket(address);
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  // The dialer speaks first, so idle connections can stay in the kernel, out of its way.
  set_option(socket.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, kIdleSeconds);
  if (bind_and_listen(socket, address)) return socket;
  if (errno == EADDRINUSE && port != 0) return {};
  throw_errno("cannot listen on " + numeric_host);
}

uint16_t port_of(const Descriptor& socket) {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  SocketAddress address = own_address(socket);
  return ntohs(reinterpret_cast<sockaddr_in*>(address.get())->sin_port);
}

Descriptor listen_local(const std::string& name) {
  SocketAddress address = local_address(name);
  Descriptor socket = open_socket(address);
  if (!bind_and_listen(socket, address)) throw_errno("cannot listen on a Unix socket");
  return socket;
}

Descriptor accept_connection(const Descriptor& listener) {
  Descriptor socket = Descriptor::open(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (!socket && errno != EAGAIN && errno != ECONNABORTED) throw_errno("cannot accept");
  return socket;
}

Descriptor connect_tcp(const std::string& numeric_host, uint16_t port) {
  return connect_to(tcp_address(numeric_host, port));
}

Descriptor connect_local(const std::string& name) {
  return connect_to(local_address(name));
}

void check_connected(int socket) {
  int code = 0;
  socklen_t size = sizeof code;
  if (getsockopt(socket, SOL_SOCKET, SO_ERROR, &code, &size) == 0 && code == 0) return;
  if (code != 0) errno = code;
  throw_errno("cannot connect");
}

void probe_tcp(const std::string& numeric_host, uint16_t port, std::chrono::milliseconds timeout) {
  const Descriptor socket = connect_tcp(numeric_host, port);
  pollfd wanted{socket.get(), POLLOUT, 0};
  if (poll(&wanted, 1, static_cast<int>(timeout.count())) <= 0) throw IoError("no answer");
  check_connected(socket.get());
  if (port_of(socket) != port || host_of(own_address(socket).get()) != numeric_host) return;
  // Dialling a free local port again and again ends up connecting a socket to itself. A reset
  // frees the port at once for the server that is yet to come.
  const linger reset{1, 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  throw IoError("nobody listens there");
}

void tune_tcp(int socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // A small message can only overtake what the kernel has not taken yet.
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1 << 20);
}

bool is_same_user(int local_socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(local_socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void hang_up(int socket) {
  shutdown(socket, SHUT_RDWR);
}

bool send_descriptors(int socket, std::string_view bytes, std::span<const int> descriptors) {
  Parcel parcel(bytes.data(), bytes.size());
  cmsghdr* control = CMSG_FIRSTHDR(&parcel.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(descriptors.size_bytes());
  std::copy_n(reinterpret_cast<const unsigned char*>(descriptors.data()), descriptors.size_bytes(),
              CMSG_DATA(control));
  parcel.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size_bytes());
  if (sendmsg(socket, &parcel.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EAGAIN || errno == ETOOMANYREFS) return false;
  throw_errno("cannot send");
}

std::optional<std::vector<Descriptor>> receive_descriptors(int socket, std::span<char> bytes) {
  Parcel parcel(bytes.data(), bytes.size());
  ssize_t received = 0;
  std::vector<Descriptor> descriptors = Descriptor::open_many([&] {
    std::vector<int> numbers;
    received = recvmsg(socket, &parcel.header, MSG_CMSG_CLOEXEC);
    const cmsghdr* control = received > 0 ? CMSG_FIRSTHDR(&parcel.header) : nullptr;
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
