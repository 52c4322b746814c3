#include "cluster/meeting_point.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "base/ids.h"
#include "base/text.h"
#include "transport/socket.h"

namespace gradwire {
namespace {

int parse_number(std::string_view text, std::string_view what) {
  int number = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end) {
    throw Error(concat(what, " must be a whole number, but is '", text, "'"));
  }
  return number;
}

uint16_t parse_port(std::string_view text, std::string_view what) {
  const int port = parse_number(text, what);
  if (port < 1 || port > UINT16_MAX) throw Error(concat(what, " must be 1 to 65535, not ", port));
  return static_cast<uint16_t>(port);
}

std::string required_variable(const char* name) {
  if (auto value = environment(name)) return *value;
  throw Error(concat("environment variable ", name,
                     " expected, but not set. Set it, start the job "
                     "with torchrun, or give an init_method such as tcp://127.0.0.1:29500"));
}

std::optional<int> from_query(std::string_view query, const std::string& key) {
  while (!query.empty()) {
    const std::string_view pair = query.substr(0, query.find('&'));
    if (pair.starts_with(key + "=")) return parse_number(pair.substr(key.size() + 1), key);
    query.remove_prefix(std::min(query.size(), pair.size() + 1));
  }
  return std::nullopt;
}

std::optional<int> from_environment(const char* variable) {
  const std::optional<std::string> value = environment(variable);
  return value ? std::optional(parse_number(*value, variable)) : std::nullopt;
}

std::string without_brackets(std::string_view host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  return std::string(bracketed ? host.substr(1, host.size() - 2) : host);
}

}  // namespace

MeetingPoint MeetingPoint::parse(const std::string& init_method, std::optional<int> rank,
                                 std::optional<int> world_size) {
  const std::string_view url = std::string_view(init_method).substr(0, init_method.find('?'));
  const std::string_view query =
      std::string_view(init_method).substr(std::min(init_method.size(), url.size() + 1));

  if (!rank) rank = from_query(query, "rank");
  if (!world_size) world_size = from_query(query, "world_size");
  // A worker that names both its store and its rank, but no size, wants a dynamic group.
  if (!world_size && (url == "env://" || !rank)) world_size = from_environment("WORLD_SIZE");
  if (!rank) rank = from_environment("RANK");
  if (!rank) {
    throw Error("rank parameter missing, and environment variable RANK expected, but not set");
  }
  const int most = static_cast<int>(kMaxPeers);
  if (world_size && (*world_size < 1 || *world_size > most)) {
    throw Error(concat("the world size must be 1 to ", most, ", not ", *world_size));
  }
  if (*rank < 0 || *rank >= world_size.value_or(most)) {
    throw Error(concat("the rank must be 0 to ", world_size.value_or(most) - 1, ", not ", *rank));
  }

  MeetingPoint point;
  point.rank = *rank;
  point.world_size = world_size;
  const size_t port_start = url.rfind(':') + 1;
  if (url == "env://") {
    point.host = without_brackets(required_variable("MASTER_ADDR"));
    point.port = parse_port(required_variable("MASTER_PORT"), "MASTER_PORT");
  } else if (url.starts_with("tcp://") && port_start > 7) {
    point.host = without_brackets(url.substr(6, port_start - 7));
    const std::string_view port = url.substr(port_start);
    point.port = parse_port(port.substr(0, port.find('/')), "the port in the init_method");
  } else if (url.starts_with("file://") && url.size() > 7) {
    point.path = url.substr(7);
  } else {
    throw Error(concat("the init_method must be env://, tcp://HOST:PORT or file://PATH, but is '",
                       init_method, "'"));
  }
  return point;
}

bool MeetingPoint::is_loopback() const {
  return host == "localhost" || gradwire::is_loopback(host);
}

std::string MeetingPoint::master_address() const {
  const std::vector<std::string> addresses = resolve_host(host);
  const auto ipv4 = std::ranges::find_if(
      addresses, [](const std::string& each) { return each.find(':') == std::string::npos; });
  return ipv4 != addresses.end() ? *ipv4 : addresses.front();
}

std::string MeetingPoint::own_address() const {
  if (is_loopback()) return master_address();
  for (const char* variable : {"GRADWIRE_INTERFACE", "TP_SOCKET_IFNAME"}) {
    if (const auto name = environment(variable)) return address_of_interface(*name);
  }
  if (!path.empty()) return outward_address();
  // On the master's own host its name often resolves to loopback, which others cannot reach.
  const std::string source = source_address_towards(master_address());
  return gradwire::is_loopback(source) ? outward_address() : source;
}

std::string MeetingPoint::describe() const {
  return path.empty() ? concat(host, " port ", port) : "the file " + path;
}

}  // namespace gradwire
