#include "rpc/flow_control.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"

namespace gradwire {
namespace {

constexpr size_t kLargestSmall = 64 * limits::kKiB;
/// For small requests and for large ones. One request may overshoot, so that any size can go.
constexpr std::array<size_t, 2> kWindowBytes = {16 * limits::kMiB, 128 * limits::kMiB};
/// What a queued request costs beyond its bytes.
constexpr size_t kOverhead = 512;

size_t window_bytes(size_t lane) {
  return kWindowBytes[lane % 2];
}

}  // namespace

size_t FlowControl::lane_of(size_t size, uint32_t depth) {
  return size_t{2} * (std::clamp(depth, 1U, kDepths) - 1) + (size <= kLargestSmall ? 0 : 1);
}

FlowControl::FlowControl(const Environment& env, Peers& peers, const MessageCodec& codec)
    : env_(env), peers_(peers), codec_(codec) {
  peers.handle(MessageType::kCredit, [this](PeerId from, Reader& in, Frame&) {
    const size_t lane = in.get<uint8_t>();
    if (lane >= kLanes) throw ProtocolError("credit for an unknown lane");
    credit(from, lane, in.get<uint64_t>());
  });
  peers.on_lost([this](PeerId lost) {
    MutexLock lock(mutex_);
    const auto account = accounts_.extract(lost);
    lock.unlock();
  });
}

void FlowControl::send(PeerId to, uint64_t call, const OutgoingMessage& request) {
  const size_t size = size_of(request.view());
  const size_t lane = lane_of(size, MessageCodec::depth_of(request));
  MutexLock lock(mutex_);
  if (peers_.is_lost(to)) return;
  Account& account = accounts_[to];
  Window& window = account.windows[lane];
  if (window.held.empty() && window.used < window_bytes(lane)) {
    window.used += size + kOverhead;
    lock.unlock();
    try {
      peers_.send(to, request.view());
    } catch (...) {  // a request to this worker itself is copied, and so may find no memory
      codec_.withdraw(to, request.head, request.payload_offset);
      credit(to, lane, size + kOverhead);
      throw;
    }
    return;
  }
  const size_t waiting = account.held_bytes;
  lock.unlock();

  Held held{{}, request.payload_offset};
  try {
    if (waiting >= limits::kHeldBackBytes) {
      throw Error(concat(
          "worker '", peers_.member(to).name, "' is not keeping up: ", waiting / limits::kMiB,
          " MiB of calls to it are waiting, and the limit is ",
          limits::kHeldBackBytes / limits::kMiB, " MiB. Wait for some of them first"));
    }
    held.frame = peers_.copy(request.view());
  } catch (...) {
    codec_.withdraw(to, request.head, request.payload_offset);
    throw;
  }
  lock.lock();
  if (peers_.is_lost(to)) return;
  env_.timeline.begin({TracePoint::Kind::kHeldBack, to, call});
  accounts_[to].held_bytes += size;
  accounts_[to].windows[lane].held.emplace(call, std::move(held));
  if (!claim_drain(to, lane)) return;  // credit may have come during the copy
  lock.unlock();
  post_drain(to, lane);
}

bool FlowControl::drop(PeerId to, uint64_t call) {
  MutexLock lock(mutex_);
  const auto account = accounts_.find(to);
  if (account == accounts_.end()) return false;
  for (Window& window : account->second.windows) {
    const auto entry = window.held.extract(call);
    if (!entry) continue;
    account->second.held_bytes -= size_of(entry.mapped().frame);
    env_.timeline.end({TracePoint::Kind::kHeldBack, to, call});
    lock.unlock();
    codec_.withdraw(to, entry.mapped().frame.head, entry.mapped().payload_offset);
    return true;
  }
  return false;
}

void FlowControl::started(PeerId from, size_t size, uint32_t depth) {
  const size_t lane = lane_of(size, depth);
  MutexLock lock(mutex_);
  if (peers_.is_lost(from)) return;
  size_t& owed = accounts_[from].windows[lane].owed;
  owed += size + kOverhead;
  if (owed < window_bytes(lane) / 4) return;
  const uint64_t amount = std::exchange(owed, 0);
  lock.unlock();
  peers_.send(from, message(MessageType::kCredit).put(static_cast<uint8_t>(lane)).put(amount));
}

void FlowControl::credit(PeerId from, size_t lane, size_t amount) {
  MutexLock lock(mutex_);
  if (peers_.is_lost(from)) return;
  size_t& used = accounts_[from].windows[lane].used;
  if (amount > used) throw ProtocolError("credit for what was never sent");
  used -= amount;
  if (!claim_drain(from, lane)) return;
  lock.unlock();
  post_drain(from, lane);
}

bool FlowControl::claim_drain(PeerId to, size_t lane) {
  Window& window = accounts_[to].windows[lane];
  if (window.draining || window.held.empty() || window.used >= window_bytes(lane)) return false;
  window.draining = true;
  return true;
}

void FlowControl::post_drain(PeerId to, size_t lane) {
  env_.scheduler.post(Lane::kPrompt, [this, to, lane] { drain(to, lane); });
}

void FlowControl::drain(PeerId to, size_t lane) {
  for (;;) {
    MutexLock lock(mutex_);
    const auto account = accounts_.find(to);
    if (account == accounts_.end()) return;
    Window& window = account->second.windows[lane];
    window.draining = !window.held.empty() && window.used < window_bytes(lane);
    if (!window.draining) return;
    const auto next = window.held.extract(window.held.begin());
    Frame& frame = next.mapped().frame;
    account->second.held_bytes -= size_of(frame);
    window.used += size_of(frame) + kOverhead;
    lock.unlock();
    env_.timeline.end({TracePoint::Kind::kHeldBack, to, next.key()});
    peers_.send_copy(to, std::move(frame));
  }
}

bool FlowControl::is_held_back(PeerId to, uint64_t call) {
  const MutexLock lock(mutex_);
  const auto account = accounts_.find(to);
  if (account == accounts_.end()) return false;
  return std::ranges::any_of(account->second.windows,
                             [&](const Window& window) { return window.held.contains(call); });
}

size_t FlowControl::held_back() {
  const MutexLock lock(mutex_);
  size_t count = 0;
  for (const auto& [peer, account] : accounts_) {
    for (const Window& window : account.windows) count += window.held.size();
  }
  return count;
}

}  // namespace gradwire
