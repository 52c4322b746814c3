#include "cluster/dynamic_leave.h"

namespace gradwire {

Departure::Departure(const Environment& env, Peers& peers, Activity& activity,
                     std::function<bool(PeerId)> has_calls_to)
    : env_(env), peers_(peers), activity_(activity), has_calls_to_(std::move(has_calls_to)) {
  if (!peers.is_dynamic()) return;
  peers.handle(Kind::kLeave, [this](PeerId from, Reader&, Frame&) {
    {
      // It is no longer listed as a member, but its functions may still call this worker.
      const std::lock_guard lock(mutex_);
      if (!announced_) awaited_.insert(from);
    }
    peers_.note_leaving(from);
    answer_when_done_with(from);
  });
  peers.handle(Kind::kFarewell, [this](PeerId from, Reader&, Frame&) { answered(from); });
  peers.on_lost([this](PeerId lost) { answered(lost); });
}

Event& Departure::begin() {
  {
    const std::lock_guard lock(mutex_);
    begun_ = true;
  }
  activity_.watch([this] { advance(); });
  advance();
  return finished_;
}

PeerId Departure::awaited() {
  const std::lock_guard lock(mutex_);
  return awaited_.empty() ? peers_.self().id : *awaited_.begin();
}

void Departure::advance() {
  const std::lock_guard lock(mutex_);
  const bool stopped = peers_.is_lost(peers_.self().id);
  if (!begun_ || !(stopped || activity_.idle_mark())) return;
  if (!std::exchange(announced_, true)) {
    peers_.note_leaving(peers_.self().id);  // first, so that Admission tells whoever this misses
    for (const Member* member : peers_.members()) {
      if (member->id != peers_.self().id && !peers_.is_lost(member->id))
        awaited_.insert(member->id);
    }
    for (const PeerId member : awaited_) peers_.send(member, message(Kind::kLeave));
  }
  if (awaited_.empty()) finished_.set();
}

void Departure::answered(PeerId member) {
  {
    const std::lock_guard lock(mutex_);
    awaited_.erase(member);
  }
  advance();
}

/// Looks now and then, which keeps leaving off the path of every call.
void Departure::answer_when_done_with(PeerId leaver) {
  if (!has_calls_to_(leaver)) {
    peers_.send(leaver, message(Kind::kFarewell));
    return;
  }
  env_.scheduler.at(env_.scheduler.now() + std::chrono::milliseconds(10),
                    [this, leaver] { answer_when_done_with(leaver); });
}

}  // namespace gradwire
