#pragma once

#include <filesystem>
#include <optional>

/// The limits that control groups set for this process, as a container's do. `root` is where /proc
/// and /sys are.
namespace gradwire {

bool is_under_cpu_quota(const std::filesystem::path& root = "/");

/// In bytes.
std::optional<size_t> memory_limit(const std::filesystem::path& root = "/");

}  // namespace gradwire
