#include "rpc/device_send_queue.h"

#include <algorithm>

#include "base/limits.h"
#include "device/devices.h"
#include "device/last_write.h"
#include "device/staging.h"
#include "device/streams.h"

namespace gradwire {
namespace {

std::vector<c10::Stream> producers_of(const OutgoingBlobs& blobs) {
  std::vector<c10::Stream> streams;
  for (const auto& source : blobs.on_devices) {
    const c10::Stream stream = current_stream(device_of(source->device()));
    if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
  }
  return streams;
}

/// Empty unless each of the tensors has one.
std::vector<std::shared_ptr<const LastWrite>> last_writes_of(const OutgoingBlobs& blobs) {
  std::vector<std::shared_ptr<const LastWrite>> writes;
  for (const auto& source : blobs.on_devices) {
    if (!writes.emplace_back(LastWrite::of(source->storage()))) return {};
  }
  return writes;
}

std::string reason_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace

struct DeviceSendQueue::PendingSend {
  PeerId to;
  OutgoingMessage outgoing;
  Deliver deliver;
  Fail fail;
  WorkTracker::Token token;
  std::vector<StreamEvent> computed = {};
  std::vector<std::shared_ptr<const LastWrite>> last_writes = {};
  std::vector<Blob> host_copies = {};
  size_t copied_bytes = 0;
};

void DeviceSendQueue::send(PeerId to, OutgoingMessage outgoing, Deliver deliver, Fail fail,
                           bool is_fetch) {
  const auto pending = std::make_shared<PendingSend>(PendingSend{
      to, std::move(outgoing), std::move(deliver), std::move(fail), work_tracker_.begin()});
  bool copied = false;
  try {
    const std::vector<c10::Stream> producers = producers_of(pending->outgoing.blobs);
    if (!std::ranges::all_of(producers, &c10::Stream::query)) {
      auto writes = last_writes_of(pending->outgoing.blobs);
      const bool have_ended = std::ranges::all_of(writes, &LastWrite::has_ended);
      if (writes.empty() || !(have_ended || is_fetch)) {
        copied = keep_copy(*pending);
        for (const c10::Stream stream : producers) pending->computed.emplace_back(stream);
      } else if (!have_ended) {
        copy_host_blobs(*pending);
        pending->last_writes = std::move(writes);
        copied = true;
      }
    }
  } catch (const std::exception& error) {
    release(*pending);
    codec_.withdraw(to, pending->outgoing.head, pending->outgoing.payload_offset);
    pending->fail(reason_of(error));
    return;
  }
  copied ? enqueue(pending) : post(*pending);
}

/// False if there is no room, and the sender has to wait for its streams after all.
bool DeviceSendQueue::keep_copy(PendingSend& pending) {
  const size_t size = size_of(pending.outgoing.view());
  {
    const MutexLock lock(mutex_);
    if (copied_bytes_ + size > limits::kDeviceSendQueueBytes) return false;
    copied_bytes_ += pending.copied_bytes = size;
  }
  try {
    for (const auto& source : pending.outgoing.blobs.on_devices) source->detach();
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  copy_host_blobs(pending);
  return true;
}

void DeviceSendQueue::copy_host_blobs(PendingSend& pending) {
  OutgoingBlobs& blobs = pending.outgoing.blobs;
  for (size_t i = 0; i < blobs.views.size(); ++i) {
    if (blobs.sources[i] != nullptr) continue;
    const Blob& copy = pending.host_copies.emplace_back(Blob::allocate(blobs.views[i].size()));
    copy_blob(blobs.views[i], nullptr, copy.data());
    blobs.views[i] = copy.view();
  }
  blobs.temporaries.clear();
}

void DeviceSendQueue::enqueue(std::shared_ptr<PendingSend> pending) {
  const bool is_marked = pending->computed.empty();
  const c10::Stream stream =
      (is_marked ? pending->last_writes.front()->events() : pending->computed).front().stream();
  const QueueKey key{pending->to, id_of(stream.device()), stream.id(), is_marked};
  MutexLock lock(mutex_);
  const auto [entry, added] = queues_.try_emplace(key);
  entry->second.push_back(std::move(pending));
  lock.unlock();
  if (added) env_.scheduler.post(Lane::kPrompt, [this, key] { drain(key); });
}

void DeviceSendQueue::drain(QueueKey key) {
  for (;;) {
    MutexLock lock(mutex_);
    std::deque<std::shared_ptr<PendingSend>>& waiting = queues_.at(key);
    if (waiting.empty()) {
      queues_.erase(key);
      return;
    }
    const std::shared_ptr<PendingSend> pending = std::move(waiting.front());
    waiting.pop_front();
    lock.unlock();
    post(*pending);
  }
}

void DeviceSendQueue::post(PendingSend& pending) {
  bool handed_over = false;
  try {
    for (const StreamEvent& event : pending.computed) event.wait();
    for (const auto& write : pending.last_writes) {
      for (const StreamEvent& event : write->events()) event.wait();
    }
    handed_over = true;
    pending.deliver(pending.outgoing);
  } catch (const std::exception& error) {
    const OutgoingMessage& unsent = pending.outgoing;
    if (!handed_over) codec_.withdraw(pending.to, unsent.head, unsent.payload_offset);
    pending.fail(reason_of(error));
  }
  release(pending);
}

void DeviceSendQueue::release(PendingSend& pending) {
  if (pending.copied_bytes == 0) return;
  const MutexLock lock(mutex_);
  copied_bytes_ -= std::exchange(pending.copied_bytes, 0);
}

}  // namespace gradwire
