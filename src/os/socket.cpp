#include "os/socket.h"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstring>
#include <memory>

#include "base/text.h"

namespace gradwire {
namespace {

constexpr int kIdleSeconds = 30;
/// TCP_RTO_MAX_MS, which Linux has since 6.15.
constexpr int kLongestRetryPause = 44;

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

Descriptor open_socket(const SocketAddress& address) {
  Descriptor opened = Descriptor::open([&] {
    return socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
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

[[noreturn]] void throw_cannot_connect() {
  const std::array outages{ENETUNREACH, EHOSTUNREACH, ENETDOWN, EHOSTDOWN, ETIMEDOUT};
  if (std::ranges::count(outages, errno) != 0) throw IoError(kNoRoute);
  if (errno == ECONNREFUSED) throw IoError(kRefused);
  if (errno == ECONNRESET || errno == ECONNABORTED) throw_errno("its connection broke");
  throw_errno("cannot connect");
}

Descriptor connect_to(SocketAddress address) {
  Descriptor socket = open_socket(address);
  if (connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    throw_cannot_connect();
  }
  return socket;
}

/// Empty if the kernel has no IPv6.
Descriptor open_probe(int family) {
  Descriptor probe = Descriptor::open([&] { return socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  if (!probe && errno != EAFNOSUPPORT) throw_errno("cannot open a socket");
  return probe;
}

}  // namespace

std::vector<std::string> resolve_host(const std::string& host) {
  std::vector<std::string> hosts;
  const AddressList found = look_up(host, 0, 0);
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    hosts.push_back(host_of(each->ai_addr));
  }
  return hosts;
}

std::string host_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

std::string peer_host_of(int socket) {
  constexpr std::string_view kMappedIpv4 = "::ffff:";
  SocketAddress address;
  if (getpeername(socket, address.get(), &address.size) != 0) return "";
  const std::string host = host_of(address.get());
  return host.starts_with(kMappedIpv4) ? host.substr(kMappedIpv4.size()) : host;
}

bool is_numeric(const std::string& host) {
  return is_ipv6(host) || host.find_first_not_of("0123456789.") == std::string::npos;
}

bool is_ipv6(const std::string& numeric_host) {
  return numeric_host.find(':') != std::string::npos;
}

bool is_loopback(const std::string& numeric_host) {
  return numeric_host.starts_with("127.") || numeric_host.starts_with("::ffff:127.") ||
         numeric_host == "::1";
}

std::optional<std::string> source_address_towards(const std::string& numeric_host) {
  SocketAddress address = tcp_address(numeric_host, 9);
  const Descriptor probe = open_probe(address.storage.ss_family);
  if (!probe || connect(probe.get(), address.get(), address.size) != 0) return std::nullopt;
  return host_of(own_address(probe).get());
}

Descriptor listen_tcp(const std::string& numeric_host, uint16_t port) {
  std::string host = numeric_host;
  if (host.empty()) host = open_probe(AF_INET6) ? "::" : "0.0.0.0";
  SocketAddress address = tcp_address(host, port);
  Descriptor socket = open_socket(address);
  if (host == "::") set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  // The dialer speaks first, so idle connections can stay in the kernel, out of its way.
  set_option(socket.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, kIdleSeconds);
  if (bind_and_listen(socket, address)) return socket;
  if (errno == EADDRINUSE && port != 0) return {};
  throw_errno("cannot listen on " + host);
}

void accept_only_loopback(int listener) {
  constexpr std::string_view kLoopback = "lo";
  setsockopt(listener, SOL_SOCKET, SO_BINDTODEVICE, kLoopback.data(), kLoopback.size());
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

bool is_broken_connection(std::string_view error) {
  return error.starts_with("its connection ");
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
  throw_cannot_connect();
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
  throw IoError(kRefused);
}

void tune_tcp(int socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // A small message can only overtake what the kernel has not taken yet.
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1 << 20);
}

void set_retransmit_limits(const Descriptor& socket, std::chrono::nanoseconds longest) {
  using std::chrono::milliseconds;
  if (longest == milliseconds::zero()) return;
  // TCP doubles the pause between its tries, and so may sleep through as long again as the outage
  // lasted. It gives up after 15 probes of a full window, which limits how short the pause can be.
  const auto pause = std::chrono::duration_cast<milliseconds>(longest / 8).count();
  set_option(socket.get(), IPPROTO_TCP, kLongestRetryPause,
             static_cast<int>(std::clamp<int64_t>(pause, 1'000, 120'000)));
  // On some routes the kernel turns this into microseconds, in 32 bits.
  set_option(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, INT_MAX / 1000);
}

bool is_same_user(int local_socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(local_socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool has_peer_closed(int socket) {
  pollfd wanted{socket, POLLRDHUP, 0};
  return poll(&wanted, 1, 0) > 0;
}

bool has_unacknowledged_bytes(int tcp_socket) {
  int count = 0;
  return ioctl(tcp_socket, SIOCOUTQ, &count) == 0 && count > 0;
}

void shutdown_socket(int socket) {
  shutdown(socket, SHUT_RDWR);
}

}  // namespace gradwire
