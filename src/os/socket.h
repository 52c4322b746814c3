#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "os/descriptor.h"

struct sockaddr;  // NOLINT(readability-identifier-naming): the system's

/// Socket functions. All sockets are non-blocking, closed on exec and on fork. Errors are IoErrors.
namespace gradwire {

/// A name or a numeric address, as numeric addresses in the resolver's order.
std::vector<std::string> resolve_host(const std::string& host);
std::string host_of(const sockaddr* address);
bool is_numeric(const std::string& host);
bool is_ipv6(const std::string& numeric_host);
bool is_loopback(const std::string& numeric_host);

/// The local address from which this host reaches `numeric_host`, if it does. Sends nothing.
std::optional<std::string> source_address_towards(const std::string& numeric_host);

/// An empty host means every interface, in IPv4 and IPv6. Port 0 takes any free one.
/// Empty if the port is taken.
Descriptor listen_tcp(const std::string& numeric_host, uint16_t port);
/// Narrows a listener on every interface, and loses no connection. Before Linux 5.7 only root can.
void accept_only_loopback(int listener);
uint16_t port_of(const Descriptor& socket);
/// The numeric address of the other end. Empty if the connection has broken.
std::string peer_host_of(int socket);

/// Listens under a name in the abstract namespace, which leaves no file behind and is visible to
/// exactly the processes in this network namespace.
Descriptor listen_local(const std::string& name);

/// Empty if no connection is waiting.
Descriptor accept_connection(const Descriptor& listener);

/// The text of the error when a host answers that nothing listens at the port.
inline constexpr const char* kRefused = "nothing listens there";

/// Whether an error's text says that a connection has been reset or closed.
bool is_broken_connection(std::string_view error);

/// The text of the error when a connection fails as it does in an outage, and may succeed later.
inline constexpr const char* kNoRoute = "there is no route to it, or it does not answer";

/// The connection is up, or has failed, when the socket becomes writable.
Descriptor connect_tcp(const std::string& numeric_host, uint16_t port);
Descriptor connect_local(const std::string& name);
void check_connected(int socket);
/// Blocks for at most `timeout`. Throws unless a connection can be made.
void probe_tcp(const std::string& numeric_host, uint16_t port, std::chrono::milliseconds timeout);
void tune_tcp(int socket);
/// Keeps TCP trying, and often, through an outage of up to `longest`. Zero changes nothing.
/// Accepted sockets inherit it from their listener.
void set_retransmit_limits(const Descriptor& socket, std::chrono::nanoseconds longest);
bool is_same_user(int local_socket);

/// Whether the other end has closed or reset the connection, whatever is still to be read.
bool has_peer_closed(int socket);
/// Whether the other end's kernel has yet to confirm some bytes that were sent.
bool has_unacknowledged_bytes(int tcp_socket);

/// Ends the connection for the peer, whoever else still holds the descriptor.
void shutdown_socket(int socket);

}  // namespace gradwire
