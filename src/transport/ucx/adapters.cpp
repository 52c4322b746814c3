#include "transport/ucx/adapters.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/text.h"
#include "os/interfaces.h"
#include "os/socket.h"

namespace gradwire::ucx {
namespace {

std::string before(char separator, const std::string& text) {
  return text.substr(0, text.find(separator));
}

std::string interface_with(const std::string& numeric_host) {
  for (const Interface& each : list_interfaces()) {
    if (is_loopback(numeric_host) ? is_loopback(each.address) : each.address == numeric_host) {
      return before(':', each.name);  // "eth0:1" labels a second address of eth0
    }
  }
  return "";
}

std::vector<std::string> active_rdma_ports() {
  namespace fs = std::filesystem;
  std::vector<std::string> ports;
  std::error_code absent;
  for (const auto& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : fs::directory_iterator(device.path() / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (!state.ends_with(" ACTIVE")) continue;
      ports.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  std::ranges::sort(ports);
  return ports;
}

}  // namespace

Adapters Adapters::of(const std::string& numeric_host) {
  if (is_loopback(numeric_host)) return {interface_with(numeric_host), {}};
  const Adapters all{interface_with(numeric_host), active_rdma_ports()};
  return all.among(environment("UCX_NET_DEVICES").value_or("all"));
}

Adapters Adapters::among(const std::string& choice) const {
  const bool negated = choice.starts_with('^');
  const auto left_out = [&](const std::string& name) {
    std::istringstream entries(choice.substr(negated ? 1 : 0));
    for (std::string entry; std::getline(entries, entry, ',');) {
      if (entry == "all" || entry == name || entry == before(':', name)) return negated;
    }
    return !negated;
  };
  Adapters chosen = *this;
  if (left_out(interface)) chosen.interface.clear();
  std::erase_if(chosen.rdma_ports, left_out);
  return chosen;
}

std::string Adapters::list() const {
  std::string names = interface;
  for (const std::string& port : rdma_ports) names += (names.empty() ? "" : ",") + port;
  return names;
}

}  // namespace gradwire::ucx
