#include "device/streams.h"

#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <future>
#include <thread>

namespace gradwire {
namespace {

using c10::impl::getDeviceGuardImpl;

/// Asking a driver anything would keep the children of a later fork from using it.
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

std::vector<c10::Stream> current_streams_of(c10::DeviceType type) {
  std::vector<c10::Stream> streams;
  const c10::DeviceIndex count = getDeviceGuardImpl(type)->deviceCount();
  streams.reserve(count);
  for (c10::DeviceIndex i = 0; i < count; ++i) streams.push_back(current_stream({type, i}));
  return streams;
}

/// A stream that is recording a graph can wait for nothing outside it. torch 2.10 cannot tell.
template <class Backend>
bool is_capturing(const Backend& backend, c10::Stream stream) {
  if constexpr (requires { backend.isStreamCapturing(stream); }) {
    return backend.isStreamCapturing(stream);
  } else {
    return false;
  }
}

std::vector<c10::Stream> side_streams() {
  std::vector<c10::Stream> streams = current_streams();
  std::erase_if(streams, [](c10::Stream each) {
    return each == default_stream(each.device()) ||
           is_capturing(*getDeviceGuardImpl(each.device_type()), each);
  });
  return streams;
}

void follow_home(const std::vector<c10::Stream>& sides) {
  for (const c10::Stream side : sides) StreamEvent(default_stream(side.device())).precede(side);
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return getDeviceGuardImpl(device.type())->getStream(device);
}

c10::Stream default_stream(c10::Device device) {
  struct Entry {
    std::once_flag once;
    std::vector<c10::Stream> streams;
  };
  static auto& by_type = *new std::array<Entry, c10::COMPILE_TIME_MAX_DEVICE_TYPES>();
  Entry& entry = by_type.at(static_cast<size_t>(device.type()));
  // Not every backend can name a default stream, but a new thread has one.
  std::call_once(entry.once, [&] {
    std::packaged_task find(current_streams_of);
    std::thread(std::ref(find), device.type()).join();
    entry.streams = find.get_future().get();
  });
  return entry.streams.at(device.index());
}

std::vector<c10::Stream> current_streams() {
  const std::optional<c10::DeviceType> type = accelerator_in_use();
  return type ? current_streams_of(*type) : std::vector<c10::Stream>();
}

std::vector<at::Tensor> on_accelerators(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> found;
  std::ranges::copy_if(tensors, std::back_inserter(found), is_on_accelerator);
  return found;
}

// CUDA's events switch to their device and back, and the way back makes a context on whichever
// device the thread was on: number 0, for a pool thread. A guard does not.
StreamEvent::StreamEvent(c10::Stream stream) : stream_(stream) {
  const c10::DeviceGuard guard(stream.device());
  event_.emplace(stream.device_type()).record(stream);
}

StreamEvent::~StreamEvent() {
  if (!event_) return;
  try {
    const c10::DeviceGuard guard(stream_.device());
    event_.reset();
  } catch (const c10::Error&) {  // ignored: the driver has failed or shut down
  }
}

void StreamEvent::precede(c10::Stream other) const {
  if (other == stream_) return;
  const c10::DeviceGuard guard(stream_.device());
  event_->block(other);
}

void StreamEvent::wait() const {
  const c10::DeviceGuard guard(stream_.device());
  event_->synchronize();
}

void wait_default_streams() {
  follow_home(side_streams());
}

void join_default_streams() {
  for (const c10::Stream side : side_streams())
    StreamEvent(side).precede(default_stream(side.device()));
}

void reset_device_and_streams() noexcept {
  try {
    const std::optional<c10::DeviceType> type = accelerator_in_use();
    if (!type) return;
    const c10::impl::DeviceGuardImplInterface& backend = *getDeviceGuardImpl(*type);
    const c10::DeviceIndex count = backend.deviceCount();
    for (c10::DeviceIndex i = 0; i < count; ++i) {
      const c10::Stream home = default_stream({*type, i});
      if (backend.getStream(home.device()) == home) continue;
      const c10::Stream left = backend.exchangeStream(home);
      if (!is_capturing(backend, left)) StreamEvent(left).precede(home);
    }
    // Unlike setDevice, this makes no CUDA context on a device that the process does not use.
    if (count > 1 && backend.getDevice().index() != 0) backend.uncheckedSetDevice({*type, 0});
  } catch (const std::exception&) {  // ignored: the driver has failed, as its next user will hear
  }
}

void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (tensor.is_sparse()) {
    const c10::AutoGradMode no_grad(false);
    record_stream(tensor._indices(), stream);
    record_stream(tensor._values(), stream);
  } else if (at::sparse_csr::is_sparse_compressed(tensor)) {
    const at::SparseCsrTensorImpl& parts = *at::sparse_csr::get_sparse_csr_impl(tensor);
    record_stream(parts.compressed_indices(), stream);
    record_stream(parts.plain_indices(), stream);
    record_stream(parts.values(), stream);
  } else if (tensor.has_storage() && !tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    getDeviceGuardImpl(stream.device_type())
        ->recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }
}

void record_current_stream(const at::Tensor& tensor) {
  if (is_on_accelerator(tensor)) record_stream(tensor, current_stream(tensor.device()));
}

void StreamSync::give() {
  for (const c10::Stream side : side_streams()) made_.emplace_back(side);
}

void StreamSync::take(const Tensors& tensors) {
  std::vector<c10::Stream> streams = side_streams();
  if (streams.empty() && made_.empty()) return;
  follow_home(streams);  // where the value was made, or where functions may have changed it since
  for (const StreamEvent& made : made_) {
    const c10::Stream taker = current_stream(made.stream().device());
    made.precede(taker);
    streams.push_back(taker);
  }
  const auto is_new = [this](c10::Stream stream) {
    return std::ranges::find(made_, stream, &StreamEvent::stream) == made_.end() &&
           std::ranges::find(takers_, stream) == takers_.end();
  };
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(streams, std::not_fn(is_new));
  }
  if (streams.empty()) return;
  try {
    for (const at::Tensor& tensor : tensors()) record_current_stream(tensor);
  } catch (const std::exception&) {  // ignored: an opaque value's memory is its user's concern
  }
  const std::lock_guard lock(mutex_);
  takers_.insert(takers_.end(), streams.begin(), streams.end());
}

}  // namespace gradwire
