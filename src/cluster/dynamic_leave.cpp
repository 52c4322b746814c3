#include "cluster/dynamic_leave.h"

namespace gradwire {

DynamicLeave::DynamicLeave(const Environment& env, Peers& peers, WorkTracker& work_tracker,
                           std::function<bool(PeerId)> has_calls_to)
    : env_(env),
      peers_(peers),
      work_tracker_(work_tracker),
      has_calls_to_(std::move(has_calls_to)) {
  if (!peers.is_dynamic()) return;
  peers.handle(MessageType::kLeave, [this](PeerId from, Reader&, Frame&) {
    {
      // It is no longer listed as a member, but its functions may still call this worker.
      const MutexLock lock(mutex_);
      if (!announced_) awaited_.insert(from);
    }
    peers_.note_leaving(from);
    answer_when_done_with(from);
  });
  peers.handle(MessageType::kLeaveAck, [this](PeerId from, Reader&, Frame&) { answered(from); });
  peers.on_lost([this](PeerId lost) { answered(lost); });
}

Event& DynamicLeave::begin() {
  {
    const MutexLock lock(mutex_);
    begun_ = true;
  }
  work_tracker_.watch([this] { advance(); });
  advance();
  return finished_;
}

PeerId DynamicLeave::awaited() {
  const MutexLock lock(mutex_);
  return awaited_.empty() ? peers_.self().id : *awaited_.begin();
}

void DynamicLeave::advance() {
  const MutexLock lock(mutex_);
  const bool stopped = peers_.is_lost(peers_.self().id);
  if (!begun_ || !(stopped || work_tracker_.idle_epoch())) return;
  if (!std::exchange(announced_, true)) {
    peers_.note_leaving(peers_.self().id);  // first, so that DynamicJoin tells whoever this misses
    for (const Member* member : peers_.members()) {
      if (member->id != peers_.self().id && !peers_.is_lost(member->id))
        awaited_.insert(member->id);
    }
    for (const PeerId member : awaited_) peers_.send(member, message(MessageType::kLeave));
  }
  if (awaited_.empty()) finished_.set();
}

void DynamicLeave::answered(PeerId member) {
  {
    const MutexLock lock(mutex_);
    awaited_.erase(member);
  }
  advance();
}

/// Looks now and then, which keeps leaving off the path of every call.
void DynamicLeave::answer_when_done_with(PeerId leaver) {
  if (!has_calls_to_(leaver)) {
    peers_.send(leaver, message(MessageType::kLeaveAck));
    return;
  }
  env_.scheduler.at(env_.scheduler.now() + std::chrono::milliseconds(10),
                    [this, leaver] { answer_when_done_with(leaver); });
}

}  // namespace gradwire
