#include "transport/blob.h"

#include <cstdlib>
#include <new>

#include "os/memory_cache.h"

namespace gradwire {

Blob Blob::allocate(size_t size) {
  // Aligning by hand keeps small blobs on malloc's fast path, which memalign misses.
  constexpr size_t kAlignment = 64;
  size_t space = size + kAlignment;
  Owner owner(std::malloc(space), std::free);
  if (!owner) {
    release_idle_memory();
    owner.reset(std::malloc(space));
  }
  void* data = owner.get();
  if (data == nullptr) throw std::bad_alloc();
  std::align(kAlignment, size, data, space);
  return {static_cast<char*>(data), size, std::move(owner)};
}

}  // namespace gradwire
