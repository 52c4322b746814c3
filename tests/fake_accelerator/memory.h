#pragma once

#include <c10/core/CachingDeviceAllocator.h>

namespace fake {

/// Like CUDA's: a freed block goes back to the stream that it was allocated on, and is reused at
/// once, unless it was recorded on another stream that has work left.
c10::DeviceAllocator& device_allocator();

c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);
int64_t pinned_bytes();

}  // namespace fake
