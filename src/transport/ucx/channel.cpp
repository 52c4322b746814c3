#include "transport/ucx/channel.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/text.h"

namespace gradwire::ucx {
namespace {

/// Large enough for UCX to move it as it will move a piece.
constexpr size_t kProbeBytes = 256 * limits::kKiB;

const char* const kPeerHasNone = "that worker does not use UCX";

}  // namespace

void Channel::add_link(std::shared_ptr<Link> link) {
  const MutexLock lock(mutex_);
  links_.push_back(std::move(link));
}

bool Channel::remove_link(const Link& link) {
  const MutexLock lock(mutex_);
  std::erase_if(links_, [&](const auto& each) { return each.get() == &link; });
  return !links_.empty();
}

void Channel::end() {
  const MutexLock delivering(delivery_mutex_);
  ended_ = true;
  fail("the link has ended", false);
}

void Channel::open(bool peer_has_ucx) {
  if (peer_has_ucx) {
    const MutexLock lock(mutex_);
    send_hello();
  } else {
    fail(kPeerHasNone, false);
  }
}

void Channel::await_set_up(TimePoint deadline) {
  MutexLock lock(mutex_);
  if (!expecting_) return;
  lock.unlock();
  set_up_over_.sleep_until(deadline);
}

void Channel::on_frame(Frame frame) {
  const MutexLock delivering(delivery_mutex_);
  if (!frame.head.starts_with(kControlPrefix)) {
    // A dialer that has UCX begins with its Hello.
    if (!up_ && !has_sent_hello()) fail(kPeerHasNone, false);
    context_.listener->on_frame(peer_, std::move(frame));
    return;
  }
  if (ended_) return;
  Message message = decode(frame.head);
  std::optional<Frame> whole;
  if (const auto* hello = std::get_if<Hello>(&message)) {
    on_hello(*hello);
  } else if (const auto* offer = std::get_if<Offer>(&message)) {
    on_offer(*offer);
  } else if (std::holds_alternative<Ready>(message)) {
    note_set_up_step(&Channel::peer_ready_);
  } else if (const auto* decline = std::get_if<Decline>(&message)) {
    fail(decline->reason, false);
  } else if (auto* announce = std::get_if<Announce>(&message)) {
    on_announce(std::move(*announce));
  } else if (const auto* remainder = std::get_if<FrameRemainder>(&message)) {
    frame.head.erase(0, kRemainderBytes);
    whole = advance(remainder->transfer,
                    [&](IncomingTransfer& incoming) { incoming.note_remainder(std::move(frame)); });
  } else {
    whole = advance(std::get<Sent>(message).transfer, &IncomingTransfer::note_sent);
  }
  if (whole) context_.listener->on_frame(peer_, std::move(*whole));
}

bool Channel::has_sent_hello() {
  const MutexLock lock(mutex_);
  return hello_sent_;
}

void Channel::send_hello() {
  if (failure_ || std::exchange(hello_sent_, true)) return;
  send_control(Hello{context_.fabric.machine()});
}

void Channel::on_hello(const Hello& theirs) {
  const auto offer = [self = shared_from_this()](const std::string& address,
                                                 const std::string& error) {
    if (!error.empty()) return self->fail(error);
    const MutexLock lock(self->mutex_);
    if (!self->failure_) self->send_control(Offer{address});
  };

  MutexLock lock(mutex_);
  if (context_.stopping) {  // read under the lock, so that `await_set_up` misses no beginning
    lock.unlock();
    return fail("one of the two is shutting down");
  }
  if (failure_) return;
  if (std::exchange(expecting_, true)) throw ProtocolError("a second hello about UCX");
  send_hello();
  context_.fabric.expect(peer_, theirs.machine, offer);
}

void Channel::on_offer(const Offer& theirs) {
  const auto outgoing = std::make_shared<Blob>(context_.network.allocate(kProbeBytes));
  std::fill_n(outgoing->data(), kProbeBytes, '\0');
  const auto incoming = std::make_shared<IncomingTransfer>(Announce{0, {{0, kProbeBytes}}});
  const auto self = shared_from_this();
  const auto arrived = [self, incoming] {
    incoming->note_piece();
    {
      const MutexLock lock(self->mutex_);
      self->send_control(Ready{});
    }
    self->note_set_up_step(&Channel::probe_arrived_);
  };

  const MutexLock lock(mutex_);
  if (failure_) return;
  if (!expecting_ || std::exchange(connected_, true))
    throw ProtocolError("an unexpected offer of UCX");
  const Fabric::Piece target =
      incoming->prepare([&](const Part& part) { return allocate(part); })[0];
  Fabric& fabric = context_.fabric;
  fabric.connect(peer_, theirs.address, [self](const std::string& error) { self->fail(error); });
  fabric.receive(peer_, target, track(arrived));
  fabric.send(context_.self, peer_, {0, {outgoing->data(), kProbeBytes}}, track([outgoing] {}));
}

void Channel::send_control(const Message& message) {
  if (!links_.empty()) links_.front()->send({encode(message)});
}

void Channel::note_set_up_step(bool Channel::*step) {
  const MutexLock lock(mutex_);
  this->*step = true;
  up_ = probe_arrived_ && peer_ready_ && !failure_;
  if (!up_) return;
  fell_back_ = false;
  set_up_over_.set();
}

/// With no frame under way the links go on alone. Otherwise that frame is lost, and so is the peer.
void Channel::fail(const std::string& reason, bool notify_peer) {
  decltype(incoming_) abandoned;  // freed after the lock is released
  const MutexLock lock(mutex_);
  if (failure_) return;
  failure_ = reason;
  up_ = false;
  set_up_over_.set();
  abandoned.swap(incoming_);
  if (expecting_) context_.fabric.disconnect(peer_);
  if (notify_peer) send_control(Decline{reason});
  if (outgoing_count_ > 0 || !abandoned.empty()) close_links("a transfer by UCX failed: " + reason);
}

void Channel::close_links(const std::string& reason) {
  for (const auto& link : links_) link->close(reason);
}

/// Counts an operation for `tick`, and fails the channel if it fails.
Fabric::Done Channel::track(std::function<void()> succeeded) {
  ++operations_;
  return [self = shared_from_this(), succeeded = std::move(succeeded)](const std::string& error) {
    {
      const MutexLock lock(self->mutex_);
      --self->operations_;
      self->stalled_ticks_ = 0;
    }
    if (!error.empty()) return self->fail(error);
    try {
      succeeded();
    } catch (const std::exception& thrown) {
      const MutexLock lock(self->mutex_);
      self->close_links(thrown.what());
    }
  };
}

void Channel::tick(int64_t timeout) {
  MutexLock lock(mutex_);
  stalled_ticks_ = operations_ > 0 ? stalled_ticks_ + 1 : 0;
  const bool stalled = timeout > 0 && stalled_ticks_ > timeout;
  lock.unlock();
  if (stalled) fail("nothing moved for the failure timeout");
  warn_of_fallback();
}

/// Only once a large blob has taken the link, so that a peer's ordinary exit warns of nothing.
void Channel::warn_of_fallback() {
  MutexLock lock(mutex_);
  if (!failure_ || !std::exchange(fell_back_, false) || ended_) return;
  const std::string cause = *failure_;
  lock.unlock();
  context_.note_fallback(cause, concat("large tensors for worker ", peer_,
                                       " take the ordinary link instead of UCX: ", cause));
}

}  // namespace gradwire::ucx
