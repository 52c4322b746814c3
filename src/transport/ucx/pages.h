#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <span>

#include "transport/blob.h"

namespace gradwire::ucx {

/// For memory that nobody wants any more, but that UCX or a peer may still touch: gives its whole
/// pages back to the system, and leaves their addresses valid. A device's memory stays as it is.
inline void release_pages(std::span<char> bytes, DeviceId device) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* start = bytes.data();
  size_t size = bytes.size();
  if (device == kHostMemory && std::align(page, page, start, size) != nullptr) {
    madvise(start, size / page * page, MADV_DONTNEED);
  }
}

}  // namespace gradwire::ucx
