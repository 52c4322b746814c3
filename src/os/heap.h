#pragma once

#include <malloc.h>

/// What glibc's allocator does with freed memory.
namespace gradwire {

/// From now on keeps all of it for reuse. A training step frees and allocates the same gradients
/// each time, and fresh pages cost several times as much as filling them. Call it before other
/// threads start.
inline void keep_freed_memory() {
  // NOLINTBEGIN(concurrency-mt-unsafe): it takes the allocator's lock
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  mallopt(M_ARENA_MAX, 1);  // any other arena maps each block of over 64 MiB by itself
  // NOLINTEND(concurrency-mt-unsafe)
}

/// Gives the system all free pages, also those between blocks that are in use.
inline void release_freed_memory() {
  malloc_trim(0);
}

}  // namespace gradwire
