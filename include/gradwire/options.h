#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "gradwire/detail/export.h"

namespace gradwire {

/// Zero means no timeout.
using Timeout = std::chrono::nanoseconds;

enum class Transport : uint8_t {
  /// Shared memory to workers on this host, TCP to the others.
  kAuto,
  kTcp,
};

struct GRADWIRE_API Options {
  /// `env://` (MASTER_ADDR and MASTER_PORT), `tcp://HOST:PORT` or `file://PATH`.
  std::string init_method = "env://";
  /// If not given, from RANK, Open MPI or Slurm.
  std::optional<int> rank = std::nullopt;
  /// If not given, from the same launcher. Without one the group is dynamic: workers come and go.
  std::optional<int> world_size = std::nullopt;

  /// For each call that has none of its own, and for each wait of a backward pass.
  Timeout rpc_timeout = std::chrono::seconds(60);
  /// How long to wait for the other workers to start.
  Timeout join_timeout = std::chrono::minutes(10);
  /// How long a worker may stay silent before it counts as lost.
  Timeout failure_timeout = std::chrono::seconds(30);

  /// How many functions may run at once. One that waits for gradwire does not count.
  int num_worker_threads = 16;
  Transport transport = Transport::kAuto;
  /// A TCP link is always authenticated, and is encrypted unless both its ends turn this off.
  bool encrypt = true;
  /// Moves large tensors by UCX, to workers that set this too. Needs `encrypt` off. See
  /// docs/guide/ucx.md.
  bool ucx = false;

  /// By the name of a callee: on which of its devices the tensors from each of this worker's
  /// arrive, such as "cuda:0" to "cuda:1" or to "cpu". Replies take the inverse.
  std::map<std::string, std::map<std::string, std::string>> device_maps = {};

  /// Adds to the map for `to`. Throws Error, and changes nothing, unless it stays one to one.
  void set_device_map(const std::string& to, const std::map<std::string, std::string>& map);
};

}  // namespace gradwire
