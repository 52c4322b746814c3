#pragma once

#include <cstdint>

/// An accelerator for tests, "fake:0" and "fake:1", registered through libtorch's PrivateUse1.
///
/// It has CUDA's rules and takes every liberty that they allow. Each stream is a thread, which runs
/// CPU kernels late: when somebody waits for them, or else after a delay. Fresh memory is full of
/// NaNs, and a freed block is reused at once. So a missing wait gives a wrong value.
extern "C" {
#pragma GCC visibility push(default)

/// Makes it this process's accelerator, for good. May be called again.
void fake_register();

/// Stops this thread's stream on that device, behind its present work, until `fake_release`.
void fake_hold(int device);
void fake_release();

/// Queues a kernel that fails. Once it has run, every use of either device throws, and so does
/// freeing a block that was recorded on a stream.
void fake_fail(int device);

/// Whether the process has done anything on that device, which on CUDA takes memory there.
bool fake_has_context(int device);

/// How often something has waited for a whole device, or for an event in the way that spins.
int64_t fake_accelerator_waits();
/// All the pinned memory that has ever been allocated.
int64_t fake_pinned_bytes();

#pragma GCC visibility pop
}
