#include "cluster/rendezvous/launcher.h"

#include <charconv>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire {
namespace {

const char* const kThisHost = "127.0.0.1";

/// Below torchrun's ports, and below those that the kernel gives to outgoing connections.
uint16_t port_for(std::string_view job) {
  constexpr uint32_t kFirst = 20'000;
  constexpr uint32_t kCount = 8'999;
  uint32_t hash = 0;  // std::hash may differ between two ranks' builds
  for (const unsigned char byte : job) hash = (hash * 131 + byte) % kCount;
  return static_cast<uint16_t>(kFirst + hash);
}

Launcher from_torchrun(const Variables& variables) {
  const int nodes = read_number(variables, "GROUP_WORLD_SIZE").value_or(0);
  // A program that adds workers of its own may have changed WORLD_SIZE.
  return {.name = "torchrun",
          .world_size = read_number(variables, nodes == 1 ? "LOCAL_WORLD_SIZE" : "WORLD_SIZE"),
          .one_node = nodes == 1,
          .restarts = true,
          .several_nodes = nodes > 1};
}

Launcher from_open_mpi(const Variables& variables) {
  Launcher launcher{.name = "Open MPI",
                    .rank = read_number(variables, "OMPI_COMM_WORLD_RANK"),
                    .world_size = read_number(variables, "OMPI_COMM_WORLD_SIZE")};
  launcher.one_node = read_number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE") == launcher.world_size;
  if (launcher.one_node) launcher.master = kThisHost;
  launcher.job = "mpi-" + variables("PMIX_NAMESPACE").value_or("");
  launcher.port = port_for(launcher.job);
  return launcher;
}

Launcher from_slurm(const Variables& variables) {
  Launcher launcher{.name = "Slurm",
                    .rank = read_number(variables, "SLURM_PROCID"),
                    .world_size = read_number(variables, "SLURM_STEP_NUM_TASKS")};
  launcher.one_node = read_number(variables, "SLURM_STEP_NUM_NODES") == 1;
  launcher.master =
      launcher.one_node ? kThisHost : first_host(variables("SLURM_STEP_NODELIST").value_or(""));
  launcher.job = concat("slurm-", variables("SLURM_JOB_ID").value_or(""), ".",
                        variables("SLURM_STEP_ID").value_or(""));
  launcher.port = port_for(launcher.job);
  return launcher;
}

}  // namespace

int parse_number(std::string_view text, std::string_view what) {
  int number = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end) {
    throw Error(concat(what, " must be a whole number, but is '", text, "'"));
  }
  return number;
}

std::optional<int> read_number(const Variables& variables, const char* name) {
  const std::optional<std::string> text = variables(name);
  return text ? std::optional(parse_number(*text, name)) : std::nullopt;
}

Launcher Launcher::detect(const Variables& variables) {
  if (variables("TORCHELASTIC_RESTART_COUNT")) return from_torchrun(variables);
  if (variables("RANK")) return {.name = "RANK"};
  if (variables("OMPI_COMM_WORLD_RANK")) return from_open_mpi(variables);
  // A batch script has SLURM_PROCID too, but runs once, however many tasks the job has.
  if (variables("SLURM_PROCID") && variables("SLURM_STEP_NUM_TASKS")) return from_slurm(variables);
  return {};
}

std::string first_host(std::string_view host_list) {
  enum class Place : uint8_t { kOutside, kFirstNumber, kOtherNumbers };
  Place place = Place::kOutside;
  std::string host;
  for (const char each : host_list) {
    if (each == '[' || each == ']') {
      place = each == '[' ? Place::kFirstNumber : Place::kOutside;
    } else if (place == Place::kOutside && each == ',') {
      break;
    } else if (place == Place::kFirstNumber && (each == ',' || each == '-')) {
      place = Place::kOtherNumbers;
    } else if (place != Place::kOtherNumbers) {
      host += each;
    }
  }
  return host;
}

}  // namespace gradwire
