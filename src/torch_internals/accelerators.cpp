#include "torch_internals/accelerators.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace gradwire {
namespace {

const c10::impl::DeviceGuardImplInterface& backend_of(c10::DeviceType type) {
  return *c10::impl::getDeviceGuardImpl(type);
}

template <class Backend>
bool is_capturing_on(const Backend& backend, c10::Stream stream) {
  if constexpr (requires { backend.isStreamCapturing(stream); }) {
    return backend.isStreamCapturing(stream);
  } else {
    return false;
  }
}

}  // namespace

std::optional<c10::DeviceType> accelerator_in_use() {
  const std::optional<c10::DeviceType> type = at::getAccelerator();
  if (!type || !c10::impl::hasDeviceGuardImpl(*type)) return std::nullopt;
  try {
    // c10's table goes on naming CUDA's own allocator when a user has plugged in another.
    auto* allocator = dynamic_cast<c10::DeviceAllocator*>(
        type == c10::kCUDA ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                           : c10::GetAllocator(*type));
    return allocator == nullptr || allocator->initialized() ? type : std::nullopt;
  } catch (const c10::Error&) {
    return std::nullopt;  // a backend without memory of its own
  }
}

c10::DeviceIndex device_count(c10::DeviceType type) {
  return c10::impl::hasDeviceGuardImpl(type) ? backend_of(type).deviceCount() : c10::DeviceIndex{0};
}

c10::Device current_device(c10::DeviceType type) {
  return backend_of(type).getDevice();
}

bool has_context(c10::Device device) {
  return at::globalContext()
      .getAcceleratorHooksInterface(device.type())
      .hasPrimaryContext(device.index());
}

void select_device(c10::Device device) {
  if (current_device(device.type()) != device) backend_of(device.type()).uncheckedSetDevice(device);
}

c10::Stream current_stream(c10::Device device) {
  return backend_of(device.type()).getStream(device);
}

void select_stream(c10::Stream stream) {
  backend_of(stream.device_type()).exchangeStream(stream);
}

c10::Stream new_high_priority_stream(c10::Device device) {
  return backend_of(device.type()).getNewStream(device, /*priority=*/-1);
}

bool is_capturing(c10::Stream stream) {
  return is_capturing_on(backend_of(stream.device_type()), stream);
}

void record_storage_on_stream(const c10::Storage& storage, c10::Stream stream) {
  backend_of(stream.device_type()).recordDataPtrOnStream(storage.data_ptr(), stream);
}

bool is_pinned_for(c10::DeviceType type, const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    return false;
  }
  // Its data may be out of reach, as that of a tensor in a torch.func transform is.
  const void* data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  return data != nullptr &&
         at::globalContext().getAcceleratorHooksInterface(type).isPinnedPtr(data);
}

at::Tensor empty_pinned_bytes(c10::DeviceType type, size_t size) {
  return at::detail::empty_generic(c10::IntArrayRef{static_cast<int64_t>(size)},
                                   at::globalContext().getPinnedMemoryAllocator(type),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, {});
}

}  // namespace gradwire
