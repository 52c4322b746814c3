#include "device/streams.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <mutex>
#include <thread>

#include "torch_internals/dense_tensors.h"
#include "torch_internals/tensor_layouts.h"

namespace gradwire {
namespace {

std::vector<c10::Stream> current_streams_of(c10::DeviceType type) {
  std::vector<c10::Stream> streams;
  const c10::DeviceIndex count = device_count(type);
  streams.reserve(count);
  for (c10::DeviceIndex i = 0; i < count; ++i) streams.push_back(current_stream({type, i}));
  return streams;
}

/// Leaves out a stream that is recording a graph, which can wait for nothing outside it.
std::vector<c10::Stream> side_streams() {
  std::vector<c10::Stream> streams = current_streams();
  std::erase_if(streams, [](c10::Stream each) {
    return each == default_stream(each.device()) || is_capturing(each);
  });
  return streams;
}

void wait_for_defaults(const std::vector<c10::Stream>& sides) {
  for (const c10::Stream side : sides) StreamEvent(default_stream(side.device())).precede(side);
}

}  // namespace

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

bool StreamEvent::has_passed() const {
  const c10::DeviceGuard guard(stream_.device());
  return event_->query();
}

// CUDA's own wait spins for as long as the kernels take. This adds at most an eighth to that time.
void StreamEvent::wait() const {
  using Clock = std::chrono::steady_clock;
  constexpr Clock::duration kSpin = std::chrono::microseconds(400);
  constexpr Clock::duration kLongestSleep = std::chrono::milliseconds(1);
  const c10::DeviceGuard guard(stream_.device());
  for (const Clock::time_point start = Clock::now(); !event_->query();) {
    const Clock::duration waited = Clock::now() - start;
    waited < kSpin ? std::this_thread::yield()
                   : std::this_thread::sleep_for(std::min(waited / 8, kLongestSleep));
  }
}

void wait_for_pinned(const std::vector<at::Tensor>& tensors) {
  const std::optional<c10::DeviceType> type = tensors.empty() ? std::nullopt : accelerator_in_use();
  const auto is_pinned = [&](const at::Tensor& each) { return is_pinned_for(*type, each); };
  if (!type || std::ranges::none_of(tensors, is_pinned)) return;
  for (const c10::Stream stream : current_streams_of(*type)) {
    if (has_context(stream.device()) && !is_capturing(stream)) StreamEvent(stream).wait();
  }
}

void wait_default_streams() {
  wait_for_defaults(side_streams());
}

void join_default_streams() {
  for (const c10::Stream side : side_streams())
    StreamEvent(side).precede(default_stream(side.device()));
}

void reset_device_and_streams() noexcept {
  try {
    const std::optional<c10::DeviceType> type = accelerator_in_use();
    if (!type) return;
    const c10::DeviceIndex count = device_count(*type);
    for (c10::DeviceIndex i = 0; i < count; ++i) {
      const c10::Stream standard = default_stream({*type, i});
      const c10::Stream left = current_stream(standard.device());
      if (left == standard) continue;
      select_stream(standard);
      if (!is_capturing(left)) StreamEvent(left).precede(standard);
    }
    if (count > 1) select_device({*type, 0});
  } catch (const std::exception&) {  // ignored: the driver has failed, which its next user will see
  }
}

void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (tensor.is_sparse()) {
    const c10::AutoGradMode no_grad(false);
    const CoordinateParts parts = coordinate_parts(tensor);
    record_stream(parts.indices, stream);
    record_stream(parts.values, stream);
  } else if (is_compressed_layout(tensor.layout())) {
    const CompressedParts parts = compressed_parts(tensor);
    record_stream(parts.compressed_indices, stream);
    record_stream(parts.plain_indices, stream);
    record_stream(parts.values, stream);
  } else if (tensor.has_storage() && !has_python_dispatch(tensor)) {
    record_storage_on_stream(tensor.storage(), stream);
  }
}

void record_current_stream(const at::Tensor& tensor) {
  if (is_on_accelerator(tensor)) record_stream(tensor, current_stream(tensor.device()));
}

void StreamSync::record() {
  for (const c10::Stream side : side_streams()) produced_.emplace_back(side);
}

void StreamSync::wait(const Tensors& tensors) {
  std::vector<c10::Stream> streams = side_streams();
  if (streams.empty() && produced_.empty()) return;
  wait_for_defaults(
      streams);  // where the value was made, or where functions may have changed it since
  for (const StreamEvent& made : produced_) {
    const c10::Stream consumer = current_stream(made.stream().device());
    made.precede(consumer);
    streams.push_back(consumer);
  }
  const auto is_new = [this](c10::Stream stream) {
    mutex_.assume_held();
    return std::ranges::find(produced_, stream, &StreamEvent::stream) == produced_.end() &&
           std::ranges::find(consumers_, stream) == consumers_.end();
  };
  {
    const MutexLock lock(mutex_);
    std::erase_if(streams, std::not_fn(is_new));
  }
  if (streams.empty()) return;
  try {
    for (const at::Tensor& tensor : tensors()) record_current_stream(tensor);
  } catch (const std::exception&) {  // ignored: an opaque value's memory is its user's concern
  }
  const MutexLock lock(mutex_);
  consumers_.insert(consumers_.end(), streams.begin(), streams.end());
}

}  // namespace gradwire
