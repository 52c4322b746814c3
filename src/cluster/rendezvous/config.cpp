#include "cluster/rendezvous/config.h"

#include <algorithm>
#include <string_view>

#include "base/ids.h"
#include "base/text.h"
#include "os/interfaces.h"
#include "os/socket.h"

namespace gradwire {
namespace {

uint16_t parse_port(std::string_view text, std::string_view what) {
  const int port = parse_number(text, what);
  if (port < 1 || port > UINT16_MAX) throw Error(concat(what, " must be 1 to 65535, not ", port));
  return static_cast<uint16_t>(port);
}

[[noreturn]] void throw_missing(const char* variable, const Launcher& launcher) {
  const std::string advice =
      launcher.name == "Open MPI"
          ? "Give mpirun the host of rank 0: -x MASTER_ADDR=HOST"
          : "Set it, start the job with torchrun, srun or mpirun, or give an init_method such as "
            "tcp://127.0.0.1:29500";
  throw Error(concat("environment variable ", variable, " expected, but not set. ", advice));
}

std::optional<int> from_query(std::string_view query, const std::string& key) {
  while (!query.empty()) {
    const std::string_view pair = query.substr(0, query.find('&'));
    if (pair.starts_with(key + "=")) return parse_number(pair.substr(key.size() + 1), key);
    query.remove_prefix(std::min(query.size(), pair.size() + 1));
  }
  return std::nullopt;
}

std::string without_brackets(std::string_view host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  return std::string(bracketed ? host.substr(1, host.size() - 2) : host);
}

bool leads_off_host(const std::string& name) {
  return !name.empty() && std::ranges::any_of(list_interfaces(), [&](const Interface& each) {
    return (each.name == name || each.address == name) && !is_loopback(each.address);
  });
}

void find_master(RendezvousConfig& config, const Variables& variables) {
  // A program that starts workers of its own, inside one task, is not the launcher's job.
  const bool launched =
      config.launcher.rank && config.world_size && config.world_size == config.launcher.world_size;
  const std::optional<std::string> host = variables("MASTER_ADDR");
  if (host || launched) config.host = without_brackets(host.value_or(config.launcher.master));
  if (config.host.empty()) throw_missing("MASTER_ADDR", launched ? config.launcher : Launcher());
  if (const std::optional<std::string> port = variables("MASTER_PORT")) {
    config.port = parse_port(*port, "MASTER_PORT");
    return;
  }
  if (!launched) throw_missing("MASTER_PORT", {});
  config.port = config.launcher.port;
  config.job = config.launcher.job + "/";
}

}  // namespace

RendezvousConfig RendezvousConfig::parse(const std::string& init_method, std::optional<int> rank,
                                         std::optional<int> world_size,
                                         const Variables& variables) {
  const std::string_view url = std::string_view(init_method).substr(0, init_method.find('?'));
  const std::string_view query =
      std::string_view(init_method).substr(std::min(init_method.size(), url.size() + 1));

  if (!rank) rank = from_query(query, "rank");
  if (!world_size) world_size = from_query(query, "world_size");
  // A worker that names both its store and its rank, but no size, wants a dynamic group.
  if (!world_size && (url == "env://" || !rank)) {
    world_size = read_number(variables, "WORLD_SIZE");
  }
  if (!rank) rank = read_number(variables, "RANK");
  Launcher launcher = Launcher::detect(variables);
  if (!rank && !world_size) world_size = launcher.world_size;
  if (!rank) rank = launcher.rank;
  if (!rank) {
    throw Error(
        "rank parameter missing, and environment variable RANK expected, but not set. Give the "
        "rank, or start each worker with torchrun, srun or mpirun");
  }
  const int most = static_cast<int>(kMaxPeers);
  if (world_size && (*world_size < 1 || *world_size > most)) {
    throw Error(concat("the world size must be 1 to ", most, ", not ", *world_size));
  }
  if ((*rank < 0 && (*rank != kAnyRank || world_size)) || *rank >= world_size.value_or(most)) {
    throw Error(concat("the rank must be 0 to ", world_size.value_or(most) - 1, ", not ", *rank));
  }

  RendezvousConfig config;
  config.rank = *rank;
  config.world_size = world_size;
  config.launcher = std::move(launcher);
  config.is_private = from_query(query, "private").value_or(0) != 0;
  const size_t port_start = url.rfind(':') + 1;
  if (url == "env://") {
    find_master(config, variables);
    config.names_other_interface = leads_off_host(variables("GRADWIRE_INTERFACE").value_or(""));
  } else if (url.starts_with("tcp://") && port_start > 7) {
    config.host = without_brackets(url.substr(6, port_start - 7));
    const std::string_view port = url.substr(port_start);
    config.port = parse_port(port.substr(0, port.find('/')), "the port in the init_method");
  } else if (url.starts_with("file://") && url.size() > 7) {
    config.path = url.substr(7);
  } else {
    throw Error(concat("the init_method must be env://, tcp://HOST:PORT or file://PATH, but is '",
                       init_method, "'"));
  }
  return config;
}

bool RendezvousConfig::is_on_one_node() const {
  return launcher.one_node && world_size && world_size == launcher.world_size;
}

bool RendezvousConfig::is_loopback() const {
  if (!path.empty() || (launcher.several_nodes && world_size >= launcher.world_size)) return false;
  if (names_other_interface && !is_on_one_node()) return false;
  if (host == "localhost") return true;
  if (is_numeric(host)) return gradwire::is_loopback(host);
  return is_on_one_node() && gradwire::is_loopback(master_address());
}

bool RendezvousConfig::may_restart() const {
  return launcher.restarts && world_size &&
         *world_size <= launcher.world_size.value_or(*world_size);
}

void RendezvousConfig::resolve(Duration timeout, const std::function<void()>& pause) {
  for (; path.empty() && resolved_host.empty(); pause()) {
    try {
      resolved_host = master_address();
      return;
    } catch (const IoError& error) {
      if (Clock::now() < deadline_after(start, timeout) && !is_numeric(host)) continue;
      throw Error(concat(error.what(), ". Is that the name of rank 0's host?"));
    }
  }
}

std::string RendezvousConfig::master_address() const {
  if (!resolved_host.empty()) return resolved_host;
  return std::ranges::min(resolve_host(host), {}, [](const std::string& each) {
    return std::pair(!source_address_towards(each), is_ipv6(each));
  });
}

std::string RendezvousConfig::describe() const {
  return path.empty() ? concat(host, " port ", port) : "the file " + path;
}

}  // namespace gradwire
