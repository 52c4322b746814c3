#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <optional>

#include "base/fork_detector.h"

/// Process-wide bounds on the memory that links map for reuse. Such memory only saves time, so it
/// must not bring the process to `vm.max_map_count` or `ulimit -v`. Thread-safe.
namespace gradwire {

/// A part of the process's budget for reusable memory, in use or idle. The budget is half of
/// `vm.max_map_count`, a quarter of the address space that `ulimit -v` leaves for it, and an eighth
/// of a container's memory limit.
class CacheQuota {
 public:
  /// Nothing if the budget is spent. Mappings of less than 1 MiB may spend only half the count.
  static std::optional<CacheQuota> acquire(size_t bytes, size_t mappings);

  CacheQuota(CacheQuota&& other) noexcept { swap(other); }
  CacheQuota& operator=(CacheQuota&& other) noexcept {
    swap(other);
    return *this;
  }
  ~CacheQuota();

 private:
  CacheQuota(size_t bytes, size_t mappings);
  void swap(CacheQuota& other) noexcept;

  size_t bytes_ = 0;
  size_t mappings_ = 0;
  ForkDetector process_;
};

/// Whether so much address space, for something that only saves time, fits that budget.
bool has_spare_address_space(size_t bytes);

/// A cache's entry in the list that `release_idle_memory` goes through. Make it the cache's last
/// member.
class CacheRegistration {
 public:
  /// `release` unmaps all that is idle. Any thread may call it.
  explicit CacheRegistration(std::function<void()> release);
  CacheRegistration(const CacheRegistration&) = delete;
  CacheRegistration& operator=(const CacheRegistration&) = delete;
  ~CacheRegistration();

  void release() const { release_(); }

 private:
  const std::function<void()> release_;
  const ForkDetector process_;
};

/// Empties every cache of this process. The caller must hold no cache's lock.
void release_idle_memory();

/// Returns `allocate()`. If that throws, empties the caches and calls it once more.
template <class Allocate>
decltype(auto) allocate_or_reclaim(const Allocate& allocate) {
  try {
    return allocate();
  } catch (const std::exception&) {
    release_idle_memory();
  }
  return allocate();
}

}  // namespace gradwire
