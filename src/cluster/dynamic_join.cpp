#include "cluster/dynamic_join.h"

#include "base/text.h"

namespace gradwire {

DynamicJoin::DynamicJoin(Peers& peers) : peers_(peers) {
  if (!peers.is_dynamic()) return;
  // Only earlier members are asked, so waiting for one's own admission first cannot deadlock.
  peers.handle(MessageType::kJoin, [this](PeerId from, Reader&, Frame&) {
    entered_.when_done([this, from] { acknowledge(from); });
  });
  peers.handle(MessageType::kJoinAck,
               [this](PeerId from, Reader&, Frame&) { answered(from, true); });
  peers.on_lost([this](PeerId lost) { answered(lost, false); });
}

void DynamicJoin::enter() {
  std::vector<PeerId> conflicting;
  std::vector<PeerId> others;
  for (PeerId id = 0; id < peers_.self().id; ++id)
    (conflicts_with(id) ? conflicting : others).push_back(id);
  {
    const MutexLock lock(mutex_);
    unasked_ = std::move(others);
  }
  ask(conflicting);
}

bool DynamicJoin::conflicts_with(PeerId member) {
  const Member& other = peers_.member(member);
  return other.name == peers_.self().name || other.rank == peers_.self().rank;
}

void DynamicJoin::ask(const std::vector<PeerId>& members) {
  const PeerId self = peers_.self().id;
  {
    const MutexLock lock(mutex_);
    awaited_ = {members.begin(), members.end()};
    awaited_.insert(self);  // holds the step open until all have been asked
  }
  for (const PeerId id : members) {
    peers_.send(id, message(MessageType::kJoin));
    if (peers_.is_lost(id)) answered(id, false);
  }
  answered(self, false);
}

void DynamicJoin::answered(PeerId member, bool alive) {
  if (alive && conflicts_with(member)) {
    const Member& other = peers_.member(member);
    const bool by_name = other.name == peers_.self().name;
    entered_.fail({.message = concat("worker '", peers_.self().name, "' cannot join: its ",
                                     by_name ? "name" : "rank", " is not unique, since worker '",
                                     other.name, "' with rank ", other.rank, " is alive")});
    return;
  }
  if (alive) peers_.admit(member);
  std::vector<PeerId> next;
  {
    const MutexLock lock(mutex_);
    if (awaited_.erase(member) == 0 || !awaited_.empty() || entered_.done().is_set()) return;
    next.swap(unasked_);
  }
  if (next.empty()) {
    entered_.succeed(true);
  } else {
    ask(next);
  }
}

void DynamicJoin::acknowledge(PeerId newcomer) {
  if (entered_.failure()) return;  // this worker is about to stop, which is answer enough
  if (!conflicts_with(newcomer)) peers_.admit(newcomer);
  if (!peers_.takes_calls(peers_.self().id)) peers_.send(newcomer, message(MessageType::kLeave));
  peers_.send(newcomer, message(MessageType::kJoinAck));
}

}  // namespace gradwire
