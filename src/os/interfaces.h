#pragma once

#include <string>
#include <vector>

namespace gradwire {

/// One address of a network interface.
struct Interface {
  std::string name;
  /// Numeric.
  std::string address;
  /// Whether it is running, and is not loopback.
  bool is_external = false;
  /// For the family of this address.
  bool has_default_route = false;
};

/// In the kernel's order.
std::vector<Interface> list_interfaces();

}  // namespace gradwire
