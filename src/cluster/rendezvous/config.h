#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/text.h"
#include "cluster/rendezvous/launcher.h"

namespace gradwire {

/// The store's location, this worker's rank and the world size: an `init_method`, with the
/// environment applied.
struct RendezvousConfig {
  /// Either a file...
  std::string path;
  /// ...or a TCP store, which rank 0 starts unless one is there.
  std::string host;
  uint16_t port = 0;

  /// `host` as a numeric address, once `resolve` has found it.
  std::string resolved_host;
  /// Whether only gradwire uses the store, which can then ask for the key. From `?private=1`.
  bool is_private = false;
  /// What it asks for, and what to tell a worker that lacks it.
  std::string store_key;
  std::string key_advice;
  /// Whether GRADWIRE_INTERFACE asks for other hosts, although MASTER_ADDR may be loopback.
  bool names_other_interface = false;
  /// From when the timeout counts.
  TimePoint start = Clock::now();

  /// For a worker that takes the next free rank of a running dynamic group.
  static constexpr int kAnyRank = INT32_MIN;
  int rank = 0;
  /// Nothing for a dynamic group.
  std::optional<int> world_size;

  Launcher launcher;
  /// Sets this job's keys in the store apart, if the user did not choose the port.
  std::string job;

  /// Takes `env://`, `tcp://HOST:PORT` or `file://PATH`. The rank and the world size come from the
  /// arguments, else from `?rank=R&world_size=N`, else from RANK and WORLD_SIZE, else from the
  /// launcher, which may also supply MASTER_ADDR and MASTER_PORT.
  static RendezvousConfig parse(const std::string& init_method, std::optional<int> rank,
                                std::optional<int> world_size,
                                const Variables& variables = environment);

  /// Whether the group is the launcher's processes, and those are all on this host.
  bool is_on_one_node() const;

  /// Whether the master address is loopback, and means that for every worker. It may not in a group
  /// that torchrun spreads over several nodes, nor where it comes from a name for this host.
  bool is_loopback() const;

  /// Whether torchrun may start the whole group again. A larger group has members that it did not
  /// start, and all must join in the same way.
  bool may_restart() const;

  /// Waits for `host` to have an address, as the name of a pod that is still starting lacks one.
  /// Calls `pause` between attempts.
  void resolve(Duration timeout, const std::function<void()>& pause);

  /// The numeric address of `host`: one with a route to it if there is any, IPv4 before IPv6.
  std::string master_address() const;

  std::string describe() const;
};

}  // namespace gradwire
