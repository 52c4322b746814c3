#include "os/cgroups.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace gradwire {
namespace {

namespace fs = std::filesystem;

/// A control group that sets a limit.
struct LimitedGroup {
  fs::path folder;
  /// Whether it is of version 2, whose files have other names than those of version 1.
  bool is_unified;
  long long limit;
};

long long number_in(const fs::path& file) {
  long long number = 0;
  std::ifstream(file) >> number;
  return number;
}

/// This process's group and its ancestors. With no limit, a file says "max", -1 or a number near
/// 2^63.
std::vector<LimitedGroup> limited_groups(const fs::path& root, const std::string& controller,
                                         const char* unified_file, const char* legacy_file) {
  constexpr long long kNoLimit = 1LL << 62;
  std::vector<LimitedGroup> limited;
  const fs::path mount = root / "sys/fs/cgroup";
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "number:controllers:path", and version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool unified = controllers.empty();
    const bool has_it = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!unified && !has_it) continue;
    // A container sees its own group at the top.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const fs::path folder = unified ? mount / group : mount / controller / group;
      const long long limit = number_in(folder / (unified ? unified_file : legacy_file));
      if (limit > 0 && limit < kNoLimit) limited.push_back({folder, unified, limit});
      if (group.empty()) break;
    }
  }
  return limited;
}

std::vector<LimitedGroup> memory_groups(const fs::path& root) {
  return limited_groups(root, "memory", "memory.max", "memory.limit_in_bytes");
}

MemoryRoom room_in(const LimitedGroup& group) {
  std::map<std::string, long long> counts;
  std::ifstream file(group.folder / "memory.stat");
  for (std::string name; file >> name;) file >> counts[name];
  const long long cached = group.is_unified ? counts["file"] - counts["shmem"]
                                            : counts["total_cache"] - counts["total_shmem"];
  const long long used =
      number_in(group.folder / (group.is_unified ? "memory.current" : "memory.usage_in_bytes"));
  struct stat status {};
  stat(group.folder.c_str(), &status);
  return {static_cast<size_t>(std::max(group.limit - used + cached, 0LL)), status.st_ino};
}

}  // namespace

bool is_under_cpu_quota(const fs::path& root) {
  return !limited_groups(root, "cpu", "cpu.max", "cpu.cfs_quota_us").empty();
}

std::optional<size_t> memory_limit(const fs::path& root) {
  const std::vector<LimitedGroup> groups = memory_groups(root);
  if (groups.empty()) return std::nullopt;
  return std::ranges::min(groups, {}, &LimitedGroup::limit).limit;
}

std::optional<MemoryRoom> memory_room(const fs::path& root) {
  std::optional<MemoryRoom> least;
  for (const LimitedGroup& group : memory_groups(root)) {
    if (const MemoryRoom room = room_in(group); !least || room.bytes < least->bytes) least = room;
  }
  return least;
}

}  // namespace gradwire
