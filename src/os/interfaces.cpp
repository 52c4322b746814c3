#include "os/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/socket.h>

#include <fstream>
#include <iterator>
#include <memory>
#include <set>
#include <sstream>

#include "os/socket.h"

namespace gradwire {
namespace {

/// The interfaces of the routes whose mask, in hexadecimal, is zero.
std::set<std::string> default_routes(const char* table, size_t name_column, size_t mask_column) {
  std::set<std::string> names;
  std::ifstream file(table);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    const std::vector<std::string> columns{std::istream_iterator<std::string>(words), {}};
    if (columns.size() <= name_column || columns.size() <= mask_column) continue;
    if (columns[mask_column].find_first_not_of('0') == std::string::npos) {
      names.insert(columns[name_column]);
    }
  }
  return names;
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  const std::set<std::string> default_ipv4 = default_routes("/proc/net/route", 0, 7);
  const std::set<std::string> default_ipv6 = default_routes("/proc/net/ipv6_route", 9, 1);

  std::vector<Interface> interfaces;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr == nullptr ? AF_UNSPEC : each->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    interfaces.push_back(
        {each->ifa_name, host_of(each->ifa_addr),
         (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING,
         (family == AF_INET ? default_ipv4 : default_ipv6).contains(each->ifa_name)});
  }
  return interfaces;
}

}  // namespace gradwire
