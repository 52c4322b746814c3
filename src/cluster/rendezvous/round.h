#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "cluster/rendezvous/store.h"

namespace gradwire {

/// The value of a key that Store::add has made. Unlike adding zero, this does not grow a file.
int64_t read_counter(Store& store, const std::string& key);

/// One numbered try at forming a group, in a store that also holds the records of workers that
/// torchrun killed.
///
/// torchrun's restart count cannot tell the tries apart: each node counts only its own failures.
/// So rank 0 numbers them, and the others trust a number once they have seen its rank 0 alive.
struct RendezvousRound {
  int64_t number = 0;

  /// For rank 0, which must then call `send_heartbeat` while it waits for the others.
  static RendezvousRound open(Store& store);
  static void send_heartbeat(Store& store);

  /// For the others. `pause` throws to end the wait.
  static RendezvousRound await_live(Store& store, const std::function<void()>& pause);

  bool is_latest(Store& store) const;
};

}  // namespace gradwire
