#include "fake_accelerator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

#include "kernels.h"
#include "memory.h"
#include "queue.h"

namespace fake {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

std::atomic<int64_t> device_waits = 0;
std::atomic<int> releases = 0;

Stream stream_at(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, current_stream(device).device(), id);
}

Queue& current_queue(int device) {
  return Queue::of(current_stream({kType, static_cast<DeviceIndex>(device)}));
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }

  Device getDevice() const override { return {kType, current_device()}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "there is no ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_at(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    const Stream before = current_stream(stream.device());
    set_current_stream(stream);
    return before;
  }
  /// As on CUDA, each priority has a few streams, which are handed out in turn.
  Stream getNewStream(Device device, int priority) const override {
    constexpr c10::StreamId kUrgent = 4;
    static std::array<std::atomic<c10::StreamId>, 2> next{};
    return stream_at(device, priority < 0 ? 1 + next[0]++ % kUrgent
                                          : 1 + kUrgent + next[1]++ % (kStreams - 1 - kUrgent));
  }
  Stream getStreamFromGlobalPool(Device device, bool urgent) const override {
    return getNewStream(device, urgent ? -1 : 0);
  }
  bool queryStream(const Stream& stream) const override {
    Queue& queue = Queue::of(stream);
    const bool is_idle = queue.has_reached(queue.end().count);
    use_context(stream.device_index());
    return is_idle;
  }
  // NOLINTNEXTLINE(modernize-use-override): torch 2.10 lacks it
  bool isStreamCapturing(const Stream& stream) const {
    use_context(stream.device_index());
    return false;
  }
  void synchronizeStream(const Stream& stream) const override {
    Queue& queue = Queue::of(stream);
    queue.wait_for(queue.end().count);
  }
  void synchronizeDevice(DeviceIndex index) const override {
    ++device_waits;
    for (c10::StreamId id = 0; id < kStreams; ++id)
      synchronizeStream(stream_at({kType, index}, id));
  }

  void record(void** event, const Stream& stream, DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    use_context(stream.device_index());
    if (*event == nullptr) *event = new Event();
    position(*event) = Queue::of(stream).end();
  }
  void block(void* event, const Stream& stream) const override {
    Queue::of(stream).push_wait(position(event));
  }
  bool queryEvent(void* event) const override {
    const auto [queue, count] = position(event);
    const bool has_passed =
        ++event_at(event).queries > 1 ? queue->poll(count) : queue->has_reached(count);
    throw_if_faulted();
    return has_passed;
  }
  void synchronizeEvent(void* event) const override {
    ++device_waits;
    position(event).queue->wait_for(position(event).count);
  }
  void destroyEvent(void* event, DeviceIndex /*device*/) const noexcept override {
    delete &event_at(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    device_allocator().recordStream(pointer, stream);
  }

 private:
  struct Event {
    Position position;
    /// Whoever asks a second time is waiting.
    std::atomic<int> queries = 0;
  };

  static Event& event_at(void* event) { return *static_cast<Event*>(event); }
  static Position& position(void* event) { return event_at(event).position; }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context(device); }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  /// The kernels are the CPU's, and so are their random numbers.
  const at::Generator& getDefaultGenerator(DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

}  // namespace
}  // namespace fake

void fake_register() {
  static std::once_flag once;
  std::call_once(once, [] {
    c10::register_privateuse1_backend("fake");
    static const c10::impl::DeviceGuardImplRegistrar guard(fake::kType, new fake::Guard());
    at::RegisterPrivateUse1HooksInterface(new fake::Hooks());
    c10::SetAllocator(fake::kType, &fake::device_allocator());
    fake::register_memory_kernels();
    fake::register_fallback();
  });
}

void fake_hold(int device) {
  fake::current_queue(device).push(
      [before = fake::releases.load()] { fake::releases.wait(before); });
}

void fake_release() {
  ++fake::releases;
  fake::releases.notify_all();
}

void fake_fail(int device) {
  fake::current_queue(device).push([] { throw std::runtime_error("an illegal instruction"); });
}

bool fake_has_context(int device) {
  return fake::has_context(static_cast<c10::DeviceIndex>(device));
}

int64_t fake_accelerator_waits() {
  return fake::device_waits;
}

int64_t fake_pinned_bytes() {
  return fake::pinned_bytes();
}
