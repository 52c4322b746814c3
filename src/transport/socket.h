#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/descriptor.h"

/// Sockets as gradwire uses them: non-blocking, closed on exec and on fork. Errors are IoErrors.
namespace gradwire {

/// A name or a numeric address, as numeric addresses in the resolver's order.
std::vector<std::string> resolve_host(const std::string& host);
bool is_loopback(const std::string& numeric_host);

/// The local address from which this host reaches `numeric_host`. Sends nothing.
std::string source_address_towards(const std::string& numeric_host);
std::string address_of_interface(const std::string& name);
/// The address of the first interface that leads off this host; loopback if there is none.
std::string outward_address();

/// Port 0 takes any free one. Empty if the port is taken.
Descriptor listen_tcp(const std::string& numeric_host, uint16_t port);
uint16_t port_of(const Descriptor& socket);

/// Listens under a name in the abstract namespace, which leaves no file behind and is visible to
/// exactly the processes that share this host's network.
Descriptor listen_local(const std::string& name);

/// Empty if nobody is waiting.
Descriptor accept_connection(const Descriptor& listener);

/// The connection is up, or has failed, when the socket becomes writable.
Descriptor connect_tcp(const std::string& numeric_host, uint16_t port);
Descriptor connect_local(const std::string& name);
void check_connected(int socket);
/// Blocks for at most `timeout`. Throws unless a connection can be made.
void probe_tcp(const std::string& numeric_host, uint16_t port, std::chrono::milliseconds timeout);
void tune_tcp(int socket);
bool is_same_user(int local_socket);

/// Ends the connection for the peer, whoever else still holds the descriptor.
void hang_up(int socket);

/// Sends a few bytes in one piece, with descriptors. False if there is no room now.
bool send_descriptors(int socket, std::string_view bytes, std::span<const int> descriptors);

/// Fills `bytes` with what one `send_descriptors` sent. Nothing if that has not arrived yet.
/// The list is short of the descriptors for which this process had no room.
std::optional<std::vector<Descriptor>> receive_descriptors(int socket, std::span<char> bytes);

}  // namespace gradwire
