#include "cluster/rendezvous/listen_address.h"

#include <algorithm>

#include "base/text.h"
#include "os/interfaces.h"
#include "os/socket.h"
#include "transport/connection/socket_network.h"

namespace gradwire {
namespace {

/// Of several addresses, the best is in the master's family, and valid beyond its own link.
std::string best_of(const std::vector<Interface>& candidates, const std::string& master) {
  const auto drawbacks = [&](const Interface& each) {
    return std::pair(each.address.starts_with("fe80:"), is_ipv6(each.address) != is_ipv6(master));
  };
  return std::ranges::min(candidates, {}, drawbacks).address;
}

std::string named_by(const char* variable, const std::string& name, const std::string& master) {
  std::vector<Interface> matches;
  std::string known;
  for (const Interface& each : list_interfaces()) {
    if (each.name == name || each.address == name) matches.push_back(each);
    known += concat(known.empty() ? "" : ", ", each.name, " ", each.address);
  }
  if (!matches.empty()) return best_of(matches, master);
  throw Error(concat(variable, " is set, but there is no network interface '", name,
                     "' with an address. This host has: ", known.empty() ? "none" : known));
}

ListenAddress without_master() {
  std::vector<Interface> candidates = list_interfaces();
  std::erase_if(candidates, [](const Interface& each) {
    return !each.is_external || each.address.starts_with("fe80:");
  });
  if (candidates.empty()) return {"127.0.0.1", "no interface leads off this host"};
  if (std::ranges::none_of(candidates, &Interface::has_default_route)) {
    return {best_of(candidates, ""), "the first interface that leads off this host"};
  }
  std::erase_if(candidates, [](const Interface& each) { return !each.has_default_route; });
  return {best_of(candidates, ""), "the interface of the default route"};
}

}  // namespace

std::string ListenAddress::one_host() const {
  if (!host.empty()) return host;
  return is_loopback(master) ? without_master().host : master;
}

bool ListenAddress::needs_only_loopback(const MemberList& member_list) const {
  const auto is_on_masters_host = [](const Member& member) {
    return SocketNetwork::Address::decode(member.address).host.empty();
  };
  return host.empty() && is_loopback(master) && !member_list.dynamic &&
         std::ranges::all_of(member_list.members, is_on_masters_host);
}

ListenAddress ListenAddress::choose(const RendezvousConfig& config) {
  const std::string master = config.path.empty() ? config.master_address() : "";
  if (config.is_loopback()) return {master, "the master address is loopback", master};
  for (const char* variable : {"GRADWIRE_INTERFACE", "TP_SOCKET_IFNAME"}) {
    if (const auto name = environment(variable)) {
      return {named_by(variable, *name, master), concat(variable, " is ", *name), master};
    }
  }
  if (config.is_on_one_node()) return {"127.0.0.1", "the whole job is on this host", master};
  if (master.empty()) return without_master();

  const std::optional<std::string> source = source_address_towards(master);
  if (!source) throw Error(concat("this host has no route to the master at ", config.describe()));
  // A name may mean one address on its own host, often loopback, and another everywhere else.
  if (!is_loopback(*source) && (*source != master || is_numeric(config.host))) {
    return {*source, "this host reaches the master from there", master};
  }
  return {"", "this is the master's host, which each worker dials as it dials the master", master,
          is_loopback(*source) ? "" : *source};
}

}  // namespace gradwire
