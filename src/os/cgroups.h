#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

/// The limits that control groups set for this process, as a container's do. `root` is where /proc
/// and /sys are.
namespace gradwire {

bool is_under_cpu_quota(const std::filesystem::path& root = "/");

/// In bytes.
std::optional<size_t> memory_limit(const std::filesystem::path& root = "/");

/// The memory that is left under one group's limit. Cached files count as free, since the kernel
/// gives them up before it kills.
struct MemoryRoom {
  size_t bytes;
  /// The inode of the group's folder, which is the same for all its processes.
  uint64_t group;
};
/// Of the group that has the least.
std::optional<MemoryRoom> memory_room(const std::filesystem::path& root = "/");

}  // namespace gradwire
