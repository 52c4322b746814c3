#pragma once

#include <string>
#include <vector>

namespace gradwire::ucx {

/// The network adapters that UCX may use, by its names for them. Left alone it would listen on all.
struct Adapters {
  /// The one interface for TCP; empty if there is none.
  std::string interface;
  /// Such as "mlx5_0:1".
  std::vector<std::string> rdma_ports;

  /// For a worker that advertises `numeric_host`: that address's interface and every active RDMA
  /// port, less those that UCX_NET_DEVICES leaves out. Only loopback, for a loopback address.
  static Adapters of(const std::string& numeric_host);

  /// Those that a value of UCX_NET_DEVICES allows.
  Adapters among(const std::string& choice) const;

  /// As a value of UCX_NET_DEVICES.
  std::string list() const;
};

}  // namespace gradwire::ucx
