#pragma once

#include <string>

#include "cluster/member.h"
#include "cluster/rendezvous/config.h"

namespace gradwire {

/// The address that a worker listens on and advertises.
struct ListenAddress {
  /// Numeric. Empty on the master's host, if only the others know how they reach it: the worker
  /// then listens on every interface, and each peer dials its own `master`.
  std::string host;
  /// Why, for the user.
  std::string reason;
  /// The numeric address at which this host reaches the master. Empty with a file.
  std::string master;
  /// With an empty `host`, this host's own address for the master's name, unless that is loopback.
  /// The others may know the name as that of a proxy, which forwards only the store's port.
  std::string second_host = {};

  static ListenAddress choose(const RendezvousConfig& config);

  /// `host`, or the best guess at it, for what cannot listen on every interface.
  std::string one_host() const;

  /// Whether this worker listens on every interface in vain: all who will ever dial it have turned
  /// out to be on this host, where the master address is loopback.
  bool needs_only_loopback(const MemberList& member_list) const;
};

}  // namespace gradwire
