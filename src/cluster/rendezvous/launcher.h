#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace gradwire {

/// Looks up an environment variable.
using Variables = std::function<std::optional<std::string>(const char* name)>;

/// Throws an Error that names `what`.
int parse_number(std::string_view text, std::string_view what);
/// The same for the variable `name`. Nothing if it is not set.
std::optional<int> read_number(const Variables& variables, const char* name);

/// The job's layout according to the variables of torchrun, mpirun or srun.
struct Launcher {
  /// Empty if no variable gives a rank.
  std::string name;
  /// From Slurm's and Open MPI's own variables.
  std::optional<int> rank;
  /// How many processes it has started, which a program may make part of a larger or smaller group.
  std::optional<int> world_size;
  /// Whether they are all on this host.
  bool one_node = false;

  /// Slurm and Open MPI choose no master. These are what every rank would choose; `master` is empty
  /// if the launcher does not tell enough, and `job` tells apart jobs that come to the same port.
  std::string master;
  uint16_t port = 0;
  std::string job;

  /// torchrun's store outlives the workers, which it may start again.
  bool restarts = false;
  /// Whether torchrun says that it has more nodes than this one.
  bool several_nodes = false;

  /// Launchers start each other and leave their variables to their children, so the innermost
  /// counts: torchrun or whoever else sets RANK, then mpirun, then srun.
  static Launcher detect(const Variables& variables);
};

/// "gpu03" for Slurm's "gpu[03-05,09],cpu1".
std::string first_host(std::string_view host_list);

}  // namespace gradwire
