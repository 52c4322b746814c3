#include "os/cpu_quota.h"

#include <fstream>
#include <string>

namespace gradwire {
namespace {

namespace fs = std::filesystem;

/// With no limit, version 2 of control groups says "max" and version 1 says -1.
bool states_quota(const fs::path& file) {
  long long microseconds = 0;
  return std::ifstream(file) >> microseconds && microseconds > 0;
}

}  // namespace

bool is_under_cpu_quota(const fs::path& root) {
  const fs::path mount = root / "sys/fs/cgroup";
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "number:controllers:path", and version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A limit may stand on any ancestor, and a container sees its own group at the top.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      if (states_quota(unified ? mount / group / "cpu.max"
                               : mount / "cpu" / group / "cpu.cfs_quota_us")) {
        return true;
      }
      if (group.empty()) break;
    }
  }
  return false;
}

}  // namespace gradwire
