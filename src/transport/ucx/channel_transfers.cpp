#include <utility>

#include "base/bytes.h"
#include "base/text.h"
#include "transport/ucx/channel.h"
#include "transport/ucx/outgoing_transfer.h"

namespace gradwire::ucx {
namespace {

constexpr size_t kSmallestPart = 128 * limits::kKiB;

void send_remainder(Link& link, FrameView frame, const Announce& announce) {
  std::vector<std::string_view> blobs;
  std::vector<BlobSource*> sources;
  auto part = announce.parts.begin();
  for (size_t index = 0; index < frame.blobs.size(); ++index) {
    if (part != announce.parts.end() && part->index == index) {
      ++part;
      continue;
    }
    blobs.push_back(frame.blobs[index]);
    if (!frame.sources.empty()) sources.push_back(frame.sources[index]);
  }
  link.send({encode(FrameRemainder{announce.transfer, frame.head}), blobs, sources});
}

}  // namespace

void Channel::send(const std::shared_ptr<Link>& link, FrameView frame) {
  Announce announce = plan(*link, frame);
  if (announce.parts.empty() || !admit(announce)) return link->send(frame);
  try {
    link->send({encode(announce)});
    send_remainder(*link, frame, announce);
    send_parts(link, frame, announce);
  } catch (const std::exception& error) {
    link->close(concat(kCannotQueue, error.what()));
  }
}

/// The blobs that are better off with UCX. On one host, that is only what lies on a device: the
/// link hands over host memory with one copy, where UCX would make two.
Announce Channel::plan(const Link& link, FrameView frame) const {
  Announce announce;
  if (frame.head.size() > limits::kHeadBytes - kRemainderBytes) return announce;
  for (uint32_t index = 0; index < frame.blobs.size(); ++index) {
    if (frame.blobs[index].size() < kSmallestPart) continue;
    const BlobSource* source = frame.source(index);
    const bool on_device = source != nullptr && reaches(source->device());
    if (!on_device && link.kind() == "shm") continue;
    announce.parts.push_back({index, frame.blobs[index].size(),
                              source != nullptr ? source->destination() : kHostMemory});
  }
  return announce;
}

/// Numbers the transfer. False if UCX is not up.
bool Channel::admit(Announce& announce) {
  MutexLock lock(mutex_);
  if (up_) {
    announce.transfer = std::exchange(next_number_, next_number_ + announce.pieces());
    ++outgoing_count_;
    return true;
  }
  fell_back_ = true;
  lock.unlock();
  warn_of_fallback();
  return false;
}

void Channel::send_parts(const std::shared_ptr<Link>& link, FrameView frame,
                         const Announce& announce) {
  const auto unsent = std::make_shared<uint64_t>(announce.pieces());  // the fabric's thread's
  const auto post = [&](Fabric::Piece piece, std::shared_ptr<Blob> owner) {
    auto left = [this, link, unsent, transfer = announce.transfer, owner = std::move(owner)] {
      if (--*unsent > 0) return;
      link->send({encode(Sent{transfer})});
      const MutexLock lock(mutex_);
      --outgoing_count_;
    };
    const MutexLock lock(mutex_);
    context_.fabric.send(context_.self, peer_, piece, track(std::move(left)));
  };
  OutgoingTransfer outgoing(context_.network, announce.transfer, post);
  for (const Part& part : announce.parts) {
    BlobSource* source = frame.source(part.index);
    if (source != nullptr && reaches(source->device()) && outgoing.snapshot(*source)) continue;
    outgoing.copy(frame.blobs[part.index], source);
  }
}

bool Channel::reaches(DeviceId device) const {
  if (context_.fabric.reaches(device)) return true;
  context_.note_fallback("device",
                         "tensors on a device pass through host memory, since this UCX cannot "
                         "reach theirs: that takes UCX 1.19 or later built with CUDA, or one built "
                         "with ROCm");
  return false;
}

void Channel::on_announce(Announce announce) {
  const auto incoming = std::make_shared<IncomingTransfer>(std::move(announce));
  const MutexLock lock(mutex_);
  if (failure_) return close_links("a transfer by UCX failed: " + *failure_);
  if (!connected_ || !incoming_.try_emplace(incoming->transfer(), incoming).second) {
    throw ProtocolError("an unexpected transfer");
  }
  // Not on this thread, since a device may take its time to find memory.
  context_.fabric.loop().post([self = shared_from_this(), incoming] { self->receive(incoming); });
}

void Channel::receive(const std::shared_ptr<IncomingTransfer>& incoming) {
  try {
    const auto pieces = incoming->prepare([&](const Part& part) { return allocate(part); });
    const MutexLock lock(mutex_);
    for (const Fabric::Piece& piece : pieces) {
      const auto arrived = [this, incoming, size = piece.bytes.size()] {
        on_piece(incoming->transfer(), size);
      };
      context_.fabric.receive(peer_, piece, track(arrived));
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

Blob Channel::allocate(const Part& part) const {
  if (part.destination != kHostMemory && context_.allocate_on_device != nullptr &&
      reaches(part.destination)) {
    try {
      return context_.allocate_on_device(part.destination, part.size);
    } catch (const std::exception&) {
      // Ignore it: whoever opens the message tries again, and gets the error.
    }
  }
  return context_.network.allocate(part.size);
}

/// The frame, if `note` completes it.
std::optional<Frame> Channel::advance(uint64_t transfer,
                                      const std::function<void(IncomingTransfer&)>& note) {
  const MutexLock lock(mutex_);
  if (failure_) return std::nullopt;
  const auto found = incoming_.find(transfer);
  if (found == incoming_.end()) throw ProtocolError("a transfer that was not announced");
  note(*found->second);
  if (!found->second->is_complete()) return std::nullopt;
  return incoming_.extract(found).mapped()->take_frame();
}

void Channel::on_piece(uint64_t transfer, size_t size) {
  bytes_received_ += size;
  std::optional<Frame> whole = advance(transfer, &IncomingTransfer::note_piece);
  if (!whole) return;
  const MutexLock delivering(delivery_mutex_);
  if (!ended_) context_.listener->on_frame(peer_, std::move(*whole));
}

}  // namespace gradwire::ucx
