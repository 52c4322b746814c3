#include "queue.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <utility>

namespace fake {
namespace {

constexpr auto kDelay = std::chrono::milliseconds(250);

thread_local std::array<c10::StreamId, kDevices> current_streams{};

std::atomic<const std::string*> fault = nullptr;
std::array<std::atomic<bool>, kDevices> contexts{};

}  // namespace

void throw_if_faulted() {
  const std::string* error = fault;
  TORCH_CHECK(error == nullptr, "a kernel failed: ", *error);
}

void use_context(c10::DeviceIndex device) {
  contexts.at(device) = true;
  throw_if_faulted();
}

bool has_context(c10::DeviceIndex device) {
  return contexts.at(device);
}

Queue& Queue::of(c10::Stream stream) {
  static auto& queues = *new std::array<std::array<Queue, kStreams>, kDevices>();
  return queues.at(stream.device_index()).at(stream.id());
}

void Queue::push(std::function<void()> kernel) {
  const MutexLock lock(mutex_);
  if (pushed_++ == 0) std::thread([this] { run(); }).detach();
  kernels_.push_back({std::move(kernel), std::chrono::steady_clock::now() + kDelay});
  if (kernels_.size() == 1) changed_.notify_all();
}

void Queue::push_wait(Position other) {
  if (other.queue == this) return;
  push([other] {
    MutexLock lock(other.queue->mutex_);
    other.queue->hurry(other.count, lock);
  });
}

Position Queue::end() {
  const MutexLock lock(mutex_);
  return {this, pushed_};
}

bool Queue::has_reached(uint64_t count) {
  const MutexLock lock(mutex_);
  return finished_ >= count;
}

bool Queue::poll(uint64_t count) {
  const MutexLock lock(mutex_);
  if (finished_ >= count) return true;
  awaited_ = std::max(awaited_, count);
  changed_.notify_all();
  return false;
}

void Queue::wait_for(uint64_t count) {
  MutexLock lock(mutex_);
  hurry(count, lock);
  throw_if_faulted();
}

void Queue::hurry(uint64_t count, MutexLock& lock) {
  if (finished_ >= count) return;
  awaited_ = std::max(awaited_, count);
  changed_.notify_all();
  while (finished_ < count) changed_.wait(lock);
}

void Queue::run() {
  const c10::InferenceMode any_tensor_may_change;
  MutexLock lock(mutex_);
  for (;;) {
    while (kernels_.empty()) changed_.wait(lock);
    Kernel kernel = std::move(kernels_.front());
    kernels_.pop_front();
    changed_.wait_until(lock, kernel.due, [this] {
      mutex_.assume_held();
      return awaited_ > finished_;
    });
    lock.unlock();
    try {
      std::exchange(kernel.run, nullptr)();
    } catch (const std::exception& thrown) {
      if (fault == nullptr) fault = new std::string(thrown.what());
    }
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

c10::Stream current_stream(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device();
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, current_streams.at(index));
}

void set_current_stream(c10::Stream stream) {
  current_streams.at(stream.device_index()) = stream.id();
}

}  // namespace fake
