#include "os/cpu_quota.h"

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "support/folder.h"

namespace gradwire::test {
namespace {

bool has_quota(const std::string& groups, const std::map<std::string, std::string>& files) {
  const Folder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root.file(name)).parent_path());
    std::ofstream(root.file(name)) << text << '\n';
  };
  write("proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  return is_under_cpu_quota(root.file(""));
}

TEST(CpuQuota, IsFoundOnTheGroupOrAnAncestor) {
  EXPECT_TRUE(has_quota("0::/", {{"cpu.max", "50000 100000"}}));
  EXPECT_TRUE(has_quota("0::/a/b", {{"a/cpu.max", "50000 100000"}, {"a/b/cpu.max", "max 100000"}}));
  EXPECT_TRUE(has_quota("3:cpuset:/\n2:cpu,cpuacct:/a", {{"cpu/cpu.cfs_quota_us", "50000"}}));
}

TEST(CpuQuota, IsNotSeenWhereThereIsNone) {
  EXPECT_FALSE(has_quota("", {}));
  EXPECT_FALSE(has_quota("0::/a", {{"a/cpu.max", "max 100000"}, {"b/cpu.max", "50000 100000"}}));
  EXPECT_FALSE(has_quota("3:cpuset:/a\n1:cpu:/",
                         {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/a/cpu.cfs_quota_us", "50000"}}));
}

}  // namespace
}  // namespace gradwire::test
