#include "autograd/send_leases.h"

namespace gradwire {

SendLeases::SendLeases(const Environment& env, Peers& peers) : env_(env), peers_(peers) {
  peers.handle(MessageType::kReleaseSends, [this](PeerId from, Reader& in, Frame&) {
    for (const GlobalId id : in.get_list<GlobalId>()) revoke(id, from);
  });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

void SendLeases::grant(GlobalId message, GlobalId context, PeerId receiver,
                       std::shared_ptr<ContextState> state) {
  {
    const MutexLock lock(mutex_);
    granted_.emplace(message, Entry{context, receiver, std::move(state)});
  }
  if (peers_.is_lost(receiver)) revoke(message, receiver);
}

void SendLeases::revoke(GlobalId message, PeerId receiver) {
  MutexLock lock(mutex_);
  const auto entry = granted_.find(message);
  if (entry == granted_.end() || entry->second.receiver != receiver) return;
  std::shared_ptr<ContextState> state = std::move(entry->second.state);
  granted_.erase(entry);
  lock.unlock();
  env_.discard(std::move(state));
}

void SendLeases::on_lost(PeerId lost) {
  std::vector<GlobalId> messages;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, entry] : granted_) {
      if (entry.receiver == lost) messages.push_back(id);
    }
  }
  for (const GlobalId id : messages) revoke(id, lost);
}

std::shared_ptr<void> SendLeases::accept(GlobalId message) {
  return {this, [self = env_.share(this), message](void*) { self->queue_release(message); }};
}

/// Leaves the sending to the I/O thread, which holds no lock, and batches what comes meanwhile.
void SendLeases::queue_release(GlobalId message) {
  if (env_.process.inherited()) return;
  MutexLock lock(mutex_);
  const bool has_timer = !releases_.empty();
  releases_[creator_of(message)].push_back(message);
  lock.unlock();
  if (!has_timer) env_.scheduler.at(env_.scheduler.now(), [this] { send_releases(); });
}

void SendLeases::send_releases() {
  MutexLock lock(mutex_);
  const auto releases = std::exchange(releases_, {});
  lock.unlock();
  for (const auto& [sender, ids] : releases) {
    peers_.send(sender, message(MessageType::kReleaseSends).put(ids));
  }
}

std::shared_ptr<ContextState> SendLeases::state_of(GlobalId send) {
  const MutexLock lock(mutex_);
  const auto next = granted_.upper_bound(send);
  return next == granted_.begin() ? nullptr : std::prev(next)->second.state;
}

std::vector<std::pair<GlobalId, std::shared_ptr<ContextState>>> SendLeases::all() {
  std::vector<std::pair<GlobalId, std::shared_ptr<ContextState>>> all;
  const MutexLock lock(mutex_);
  all.reserve(granted_.size());
  for (const auto& [id, entry] : granted_) all.emplace_back(entry.context, entry.state);
  return all;
}

size_t SendLeases::size() {
  const MutexLock lock(mutex_);
  return granted_.size();
}

}  // namespace gradwire
