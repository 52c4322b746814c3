#include "rpc/outbox.h"

#include <algorithm>

#include "base/limits.h"
#include "device/devices.h"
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

std::string reason_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace

struct Outbox::Letter {
  PeerId to;
  Outgoing outgoing;
  Deliver deliver;
  Fail fail;
  WorkTracker::Token token;
  std::vector<StreamEvent> computed = {};
  std::vector<Blob> host_copies = {};
  size_t copied_bytes = 0;
};

void Outbox::send(PeerId to, Outgoing outgoing, Deliver deliver, Fail fail) {
  const auto letter = std::make_shared<Letter>(
      Letter{to, std::move(outgoing), std::move(deliver), std::move(fail), work_tracker_.begin()});
  bool copied = false;
  try {
    const std::vector<c10::Stream> producers = producers_of(letter->outgoing.blobs);
    if (!std::ranges::all_of(producers, &c10::Stream::query)) {
      copied = keep_copy(*letter);
      for (const c10::Stream stream : producers) letter->computed.emplace_back(stream);
    }
  } catch (const std::exception& error) {
    release(*letter);
    courier_.withdraw(to, letter->outgoing.head, letter->outgoing.payload_offset);
    letter->fail(reason_of(error));
    return;
  }
  copied ? enqueue(letter) : post(*letter);
}

/// False if there is no room, and the sender has to wait for its streams after all.
bool Outbox::keep_copy(Letter& letter) {
  const size_t size = size_of(letter.outgoing.view());
  {
    const std::lock_guard lock(mutex_);
    if (copied_bytes_ + size > limits::kOutboxBytes) return false;
    copied_bytes_ += letter.copied_bytes = size;
  }
  OutgoingBlobs& blobs = letter.outgoing.blobs;
  try {
    for (const auto& source : blobs.on_devices) source->detach();
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  for (size_t i = 0; i < blobs.views.size(); ++i) {
    if (blobs.sources[i] != nullptr) continue;
    const Blob& copy = letter.host_copies.emplace_back(Blob::allocate(blobs.views[i].size()));
    copy_blob(blobs.views[i], nullptr, copy.data());
    blobs.views[i] = copy.view();
  }
  blobs.temporaries.clear();
  return true;
}

void Outbox::enqueue(std::shared_ptr<Letter> letter) {
  const c10::Stream stream = letter->computed.front().stream();
  const Line line{letter->to, id_of(stream.device()), stream.id()};
  std::unique_lock lock(mutex_);
  const auto [entry, added] = lines_.try_emplace(line);
  entry->second.push_back(std::move(letter));
  lock.unlock();
  if (added) env_.scheduler.post(Lane::kPrompt, [this, line] { drain(line); });
}

void Outbox::drain(Line line) {
  for (;;) {
    std::unique_lock lock(mutex_);
    std::deque<std::shared_ptr<Letter>>& waiting = lines_.at(line);
    if (waiting.empty()) {
      lines_.erase(line);
      return;
    }
    const std::shared_ptr<Letter> letter = std::move(waiting.front());
    waiting.pop_front();
    lock.unlock();
    post(*letter);
  }
}

void Outbox::post(Letter& letter) {
  bool handed_over = false;
  try {
    for (const StreamEvent& event : letter.computed) event.wait();
    handed_over = true;
    letter.deliver(letter.outgoing);
  } catch (const std::exception& error) {
    const Outgoing& unsent = letter.outgoing;
    if (!handed_over) courier_.withdraw(letter.to, unsent.head, unsent.payload_offset);
    letter.fail(reason_of(error));
  }
  release(letter);
}

void Outbox::release(Letter& letter) {
  if (letter.copied_bytes == 0) return;
  const std::lock_guard lock(mutex_);
  copied_bytes_ -= std::exchange(letter.copied_bytes, 0);
}

}  // namespace gradwire
