#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <optional>

/// An accelerator's backend, through the interface that torch's device guards use. Unlike the
/// functions of `at::accelerator`, none of these starts a driver unless it says so.
///
/// Assumes that a backend's allocator is initialized once the process has used the accelerator.
namespace gradwire {

/// Empty until the process has used it. Asking the driver would keep the children of a later fork
/// from using the accelerator.
std::optional<c10::DeviceType> accelerator_in_use();

/// 0 for a type without a backend.
c10::DeviceIndex device_count(c10::DeviceType type);
/// This thread's.
c10::Device current_device(c10::DeviceType type);
/// Whether the process has used this device. Any call on one of its streams would do so.
bool has_context(c10::Device device);
/// Unlike a device guard, this makes no CUDA context on a device that the process does not use.
void select_device(c10::Device device);

/// This thread's.
c10::Stream current_stream(c10::Device device);
void select_stream(c10::Stream stream);
/// Starts the driver.
c10::Stream new_high_priority_stream(c10::Device device);
/// Whether `stream` is recording a graph. False with torch 2.10, which cannot tell.
bool is_capturing(c10::Stream stream);

/// Once `storage` is freed, its memory is not reused before the work that `stream` has by then.
void record_storage_on_stream(const c10::Storage& storage, c10::Stream stream);

/// For a type that is in use.
bool is_pinned_for(c10::DeviceType type, const at::Tensor& tensor);
/// A flat tensor on the CPU, in memory that is pinned for `type`. Starts the driver.
at::Tensor empty_pinned_bytes(c10::DeviceType type, size_t size);

}  // namespace gradwire
