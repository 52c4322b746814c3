#include "os/memory_cache.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdint>
#include <set>

#include "base/limits.h"
#include "base/mutex.h"
#include "os/cgroups.h"
#include "os/descriptor.h"

namespace gradwire {
namespace {

constexpr size_t kDefaultMaxMapCount = 65'530;
constexpr size_t kSmallMapping = limits::kMiB;

/// The process's totals of CacheQuota, and its registered caches.
struct Caches {
  std::atomic<size_t> bytes = 0;
  std::atomic<size_t> mappings = 0;
  Mutex mutex;
  std::set<const CacheRegistration*> registered GUARDED_BY(mutex);
};

/// Never destroyed, since blobs may outlive main. A forked child starts afresh.
Caches& caches() {
  static Caches* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Caches; });
    return new Caches;
  }();
  return *current;
}

std::optional<size_t> first_number_in(const char* path) {
  const Descriptor file = Descriptor::open([&] { return ::open(path, O_RDONLY | O_CLOEXEC); });
  std::array<char, 32> text{};
  if (!file || ::read(file.get(), text.data(), text.size()) <= 0) return std::nullopt;
  size_t number = 0;
  if (std::from_chars(text.begin(), text.end(), number).ec != std::errc()) return std::nullopt;
  return number;
}

size_t mapping_budget() {
  static const size_t most =
      first_number_in("/proc/sys/vm/max_map_count").value_or(kDefaultMaxMapCount);
  return most / 2;
}

/// A shared block counts against its sender's control group for as long as the receiver keeps it,
/// and at the limit the kernel kills where it might refuse.
size_t container_budget() {
  static const size_t most = memory_limit().value_or(SIZE_MAX) / 8;
  return most;
}

size_t address_space_budget() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return SIZE_MAX;
  const std::optional<size_t> pages = first_number_in("/proc/self/statm");
  if (!pages) return 0;
  const size_t mapped = *pages * static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t available = limit.rlim_cur / 4 + caches().bytes / 4;
  return available > mapped / 4 ? available - mapped / 4 : 0;
}

}  // namespace

std::optional<CacheQuota> CacheQuota::acquire(size_t bytes, size_t mappings) {
  const size_t most_bytes = std::min(address_space_budget(), container_budget());
  const size_t most_mappings = mapping_budget() / (bytes < kSmallMapping ? 2 : 1);
  CacheQuota quota(bytes, mappings);
  if (caches().bytes > most_bytes) return std::nullopt;
  if (mappings > 0 && caches().mappings > most_mappings) return std::nullopt;
  return quota;
}

bool has_spare_address_space(size_t bytes) {
  return caches().bytes + bytes <= address_space_budget();
}

CacheQuota::CacheQuota(size_t bytes, size_t mappings) : bytes_(bytes), mappings_(mappings) {
  caches().bytes += bytes_;
  caches().mappings += mappings_;
}

CacheQuota::~CacheQuota() {
  if (process_.inherited() || (bytes_ == 0 && mappings_ == 0)) return;
  caches().bytes -= bytes_;
  caches().mappings -= mappings_;
}

void CacheQuota::swap(CacheQuota& other) noexcept {
  std::swap(bytes_, other.bytes_);
  std::swap(mappings_, other.mappings_);
  std::swap(process_, other.process_);
}

CacheRegistration::CacheRegistration(std::function<void()> release) : release_(std::move(release)) {
  const MutexLock lock(caches().mutex);
  caches().registered.insert(this);
}

CacheRegistration::~CacheRegistration() {
  if (process_.inherited()) return;
  const MutexLock lock(caches().mutex);
  caches().registered.erase(this);
}

void release_idle_memory() {
  const MutexLock lock(caches().mutex);
  for (const CacheRegistration* cache : caches().registered) cache->release();
}

}  // namespace gradwire
