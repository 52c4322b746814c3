#pragma once

#include <filesystem>

namespace gradwire {

/// Whether a control group limits this process's CPU time, as a container's CPU limit does.
/// `root` is where /proc and /sys are.
bool is_under_cpu_quota(const std::filesystem::path& root = "/");

}  // namespace gradwire
