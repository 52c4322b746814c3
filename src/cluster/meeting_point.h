#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gradwire {

/// Where the workers of a job find each other: an `init_method`, with the environment applied.
struct MeetingPoint {
  /// Either a file...
  std::string path;
  /// ...or a TCP store, which rank 0 starts unless one is there.
  std::string host;
  uint16_t port = 0;

  int rank = 0;
  /// Nothing for a dynamic group.
  std::optional<int> world_size;

  /// Takes `env://`, `tcp://HOST:PORT` or `file://PATH`. The rank and the world size come from the
  /// arguments, else from `?rank=R&world_size=N`, else from RANK and WORLD_SIZE.
  static MeetingPoint parse(const std::string& init_method, std::optional<int> rank,
                            std::optional<int> world_size);

  /// Whether the user named a loopback address, and so a job on one machine.
  bool is_loopback() const;

  /// The numeric address of `host`.
  std::string master_address() const;

  /// The numeric address under which the other workers can reach this one.
  std::string own_address() const;

  std::string describe() const;
};

}  // namespace gradwire
