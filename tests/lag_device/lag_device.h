#pragma once

#include <cstdint>

/// An accelerator for tests, "lag:0" and "lag:1", registered through libtorch's PrivateUse1.
///
/// It has CUDA's rules and is as unkind as they allow. Each stream is a thread, which runs CPU
/// kernels late: when somebody waits for them, or else after a lag. Fresh memory is full of NaNs,
/// and a freed block is reused at once. So a missing wait gives a wrong value.
extern "C" {
#pragma GCC visibility push(default)

/// Makes it this process's accelerator, for good. May be called again.
void lag_register();

/// Stops this thread's stream on that device, behind its present work, until `lag_release`.
void lag_hold(int device);
void lag_release();

/// Queues a kernel that fails. The next wait for that stream throws.
void lag_fail(int device);

/// How often something has waited for a whole device.
int64_t lag_device_waits();
/// All the pinned memory that has ever been allocated.
int64_t lag_pinned_bytes();

#pragma GCC visibility pop
}
