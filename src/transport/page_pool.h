#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/limits.h"
#include "base/mutex.h"
#include "gradwire/error.h"
#include "os/mapping.h"
#include "os/memory_cache.h"
#include "transport/blob.h"

namespace gradwire {

/// The most idle memory that one pool keeps.
inline constexpr size_t kMaxIdlePoolBytes = limits::kGiB;

/// A pool of private memory for large blobs. Touching fresh pages costs more than copying into
/// them, so pages are reused. Thread-safe.
class PagePool : public std::enable_shared_from_this<PagePool> {
 public:
  Blob allocate(size_t size);

  /// Unmaps what has been idle since the call before.
  void trim();

  /// Unmaps what is idle, and from now on whatever becomes so.
  void close();

 private:
  struct Lease;
  struct Pages {
    Mapping memory;
    /// Pages without one are not kept when they fall idle.
    std::optional<CacheQuota> quota;
    bool stale = false;
  };

  Pages take(size_t capacity);
  void recycle(Pages pages);
  void release_idle();

  const ForkDetector process_;
  Mutex mutex_;
  std::vector<Pages> idle_ GUARDED_BY(mutex_);
  size_t idle_bytes_ GUARDED_BY(mutex_) = 0;
  bool closed_ GUARDED_BY(mutex_) = false;

  const CacheRegistration registration_{[this] { release_idle(); }};
};

/// As `allocate_or_reclaim`, with an error that can be the reason for closing the link.
template <class Allocate>
decltype(auto) allocate_for_message(const Allocate& allocate) {
  try {
    return allocate_or_reclaim(allocate);
  } catch (const std::exception& error) {
    throw Error(std::string("there was no memory for a message from it: ") + error.what());
  }
}

}  // namespace gradwire
