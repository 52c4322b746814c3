#include "device/copier.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "base/mutex.h"
#include "device/devices.h"

namespace gradwire {
namespace {

constexpr size_t kMostIdleBuffers = 16;

at::Tensor part_of(const at::Tensor& bytes, size_t offset, size_t size) {
  if (size == static_cast<size_t>(bytes.numel())) return bytes;
  return bytes.narrow(0, static_cast<int64_t>(offset), static_cast<int64_t>(size));
}

}  // namespace

// CUDA hands out the same few streams again and again. Those of high priority are seldom asked for,
// so a copy is unlikely to queue behind a user's work.
Copier::Copier(c10::Device device)
    : downloads(new_high_priority_stream(device)), uploads(new_high_priority_stream(device)) {}

Copier& Copier::of(c10::Device device) {
  static Mutex mutex;
  static auto& copiers = *new std::map<DeviceId, Copier*>();  // drivers shut down before statics do
  const MutexLock lock(mutex);
  if (const auto found = copiers.find(id_of(device)); found != copiers.end()) return *found->second;
  require(device);
  at::globalContext().lazyInitDevice(device.type());
  const c10::DeviceGuard guard(device);
  return *(copiers[id_of(device)] = new Copier(device));
}

Copier::Buffer::~Buffer() {
  if (!memory_.defined()) return;
  try {
    wait();
    const MutexLock lock(copier_.mutex_);
    if (copier_.idle_.size() < kMostIdleBuffers) copier_.idle_.push_back(std::move(memory_));
  } catch (const std::exception&) {  // ignored: the device has failed, and the copy's user is told
    // Before torch 2.16, freeing pinned memory would now throw in a destructor.
    [[maybe_unused]] const at::Tensor* leaked = new at::Tensor(std::move(memory_));
  }
}

const at::Tensor& Copier::Buffer::memory() {
  if (memory_.defined()) return memory_;
  {
    const MutexLock lock(copier_.mutex_);
    if (!copier_.idle_.empty()) {
      memory_ = std::move(copier_.idle_.back());
      copier_.idle_.pop_back();
      return memory_;
    }
  }
  const c10::Device device = copier_.uploads.device();
  const c10::DeviceGuard guard(device);
  memory_ = empty_pinned_bytes(device.type(), kBufferBytes);
  return memory_;
}

char* Copier::Buffer::data() {
  return static_cast<char*>(memory().data_ptr());
}

void Copier::Buffer::download(const at::Tensor& bytes, size_t offset, size_t size) {
  const c10::StreamGuard guard(copier_.downloads);
  part_of(memory(), 0, size).copy_(part_of(bytes, offset, size), /*non_blocking=*/true);
  copied_.emplace(copier_.downloads);
}

void Copier::Buffer::upload(const at::Tensor& bytes, size_t offset, size_t size) {
  const c10::StreamGuard guard(copier_.uploads);
  part_of(bytes, offset, size).copy_(part_of(memory(), 0, size), /*non_blocking=*/true);
  copied_.emplace(copier_.uploads);
}

void Copier::Buffer::wait() {
  if (copied_) copied_->wait();
  copied_.reset();
}

}  // namespace gradwire
