#include "os/cgroups.h"

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "support/folder.h"

namespace gradwire::test {
namespace {

using Files = std::map<std::string, std::string>;

template <class Read>
auto read_from(const Read& read, const std::string& groups, const Files& files) {
  const Folder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root.file(name)).parent_path());
    std::ofstream(root.file(name)) << text << '\n';
  };
  write("proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  return read(root.file(""));
}

bool has_quota(const std::string& groups, const Files& files) {
  return read_from(is_under_cpu_quota, groups, files);
}

TEST(MemoryLimit, IsTheLowestOnTheGroupAndItsAncestors) {
  EXPECT_EQ(
      read_from(memory_limit, "0::/a/b", {{"a/memory.max", "700"}, {"a/b/memory.max", "900"}}),
      700);
  EXPECT_EQ(read_from(memory_limit, "4:memory:/", {{"memory/memory.limit_in_bytes", "500"}}), 500);
  EXPECT_FALSE(read_from(memory_limit, "0::/", {{"memory.max", "max"}}));
  EXPECT_FALSE(read_from(memory_limit, "4:memory:/",
                         {{"memory/memory.limit_in_bytes", "9223372036854771712"}}));
}

TEST(MemoryRoom, IsTheLeastUnderAnyLimitAndCountsCachedFilesAsFree) {
  const Files unified{{"a/memory.max", "900"},
                      {"a/memory.current", "800"},
                      {"a/memory.stat", "anon 1\nfile 50\nshmem 20"},
                      {"a/b/memory.max", "700"},
                      {"a/b/memory.current", "100"}};
  EXPECT_EQ(read_from(memory_room, "0::/a/b", unified).value().bytes, 130);
  const Files legacy{{"memory/memory.limit_in_bytes", "500"},
                     {"memory/memory.usage_in_bytes", "400"},
                     {"memory/memory.stat", "cache 1\ntotal_cache 50\ntotal_shmem 20"}};
  EXPECT_EQ(read_from(memory_room, "4:memory:/", legacy).value().bytes, 130);
  EXPECT_FALSE(read_from(memory_room, "0::/", {{"memory.max", "max"}}));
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
