#include "os/cgroups.h"

#include <algorithm>
#include <fstream>
#include <string>

namespace gradwire {
namespace {

namespace fs = std::filesystem;

/// The lowest number in a controller's file, which has other names in versions 2 and 1 of control
/// groups. With no limit, a file says "max", -1 or a number near 2^63.
std::optional<size_t> lowest_limit(const fs::path& root, const std::string& controller,
                                   const char* unified_file, const char* legacy_file) {
  constexpr long long kNoLimit = 1LL << 62;
  long long lowest = kNoLimit;
  const fs::path mount = root / "sys/fs/cgroup";
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "number:controllers:path", and version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool unified = controllers.empty();
    const bool has_it = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!unified && !has_it) continue;
    // A limit may stand on any ancestor, and a container sees its own group at the top.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      std::ifstream file(unified ? mount / group / unified_file
                                 : mount / controller / group / legacy_file);
      if (long long limit = 0; file >> limit && limit > 0) lowest = std::min(lowest, limit);
      if (group.empty()) break;
    }
  }
  return lowest < kNoLimit ? std::optional<size_t>(lowest) : std::nullopt;
}

}  // namespace

bool is_under_cpu_quota(const fs::path& root) {
  return lowest_limit(root, "cpu", "cpu.max", "cpu.cfs_quota_us").has_value();
}

std::optional<size_t> memory_limit(const fs::path& root) {
  return lowest_limit(root, "memory", "memory.max", "memory.limit_in_bytes");
}

}  // namespace gradwire
