#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <algorithm>
#include <map>

#include "base/mutex.h"

/// ThreadSanitizer knows memory by its address. Were the two ends of a link in one process to map a
/// ring or a block twice, it would see neither the order that their atomics give nor a race on
/// their bytes. So in its builds, and only there, they share one mapping.
namespace gradwire::tsan_mappings {

#if defined(__SANITIZE_THREAD__)
inline constexpr bool kNeeded = true;
#elif defined(__has_feature)
inline constexpr bool kNeeded = __has_feature(thread_sanitizer);
#else
inline constexpr bool kNeeded = false;
#endif

/// The reference-counted address of each shared file that this process has mapped. Thread-safe.
class Table {
 public:
  static Table& get() {
    static auto* const table = new Table;  // never destroyed: blobs may outlive main
    return *table;
  }

  /// The address to use for `file`. Unmaps `fresh` if there is an earlier one.
  char* adopt(ino_t file, char* fresh, size_t size) {
    const MutexLock lock(mutex_);
    Entry& entry = entries_.try_emplace(file, Entry{fresh}).first->second;
    if (++entry.users > 1) munmap(fresh, size);
    return entry.address;
  }

  /// Whether somebody else still uses `address`.
  bool leave(const char* address) {
    const MutexLock lock(mutex_);
    const auto entry = std::ranges::find_if(
        entries_, [&](const auto& each) { return each.second.address == address; });
    if (entry == entries_.end()) return false;
    if (--entry->second.users > 0) return true;
    entries_.erase(entry);
    return false;
  }

 private:
  struct Entry {
    char* address;
    size_t users = 0;
  };

  Mutex mutex_;
  std::map<ino_t, Entry> entries_ GUARDED_BY(mutex_);
};

}  // namespace gradwire::tsan_mappings
