#include "rref/owned_values.h"

#include "base/text.h"

namespace gradwire {
namespace {

constexpr std::string_view kCreating = "the creation of a reference's value";

Failure missing_value(const std::string& owner, bool surely_unsent) {
  return {surely_unsent ? Failure::Kind::kRemote : Failure::Kind::kLost,
          concat("The value of this reference is missing on worker '", owner, "': ",
                 surely_unsent ? "" : "the worker that passed the reference on was lost first, or ",
                 "the call that makes it could not be sent"),
          owner};
}

}  // namespace

OwnedValues::OwnedValues(const Environment& env, Peers& peers) : env_(env), peers_(peers) {
  peers.handle(MessageType::kValueGone, [this](PeerId, Reader& in, Frame&) {
    const auto id = in.get<GlobalId>();
    fail_unless_begun(id, missing_value(peers_.self().name, in.get<bool>()));
  });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

std::shared_ptr<Slot> OwnedValues::begin_creation(GlobalId id, PeerId creator) {
  const MutexLock lock(mutex_);
  // This worker's own reference was counted when it made the handle.
  const bool gets_ref = creator != peers_.self().id && !peers_.is_lost(creator);
  if (!gets_ref && !entries_.contains(id)) return std::make_shared<Slot>();
  Entry& entry = entries_[id];
  entry.creation_begun = true;
  if (gets_ref) ++entry.refs[creator];
  return entry.slot;
}

void OwnedValues::add_first_ref(GlobalId id) {
  const MutexLock lock(mutex_);
  ++entries_[id].refs[peers_.self().id];
}

void OwnedValues::add_ref(GlobalId id, PeerId holder) {
  {
    const MutexLock lock(mutex_);
    if (holder != peers_.self().id && peers_.is_lost(holder)) return;
    if (const auto entry = entries_.find(id); entry != entries_.end()) {
      ++entry->second.refs[holder];
      return;
    }
    peers_.member(creator_of(id));  // refuses an impossible id while there is nothing to undo
    ++entries_[id].refs[holder];
  }
  const PeerId creator = creator_of(id);
  peers_.send(creator, message(MessageType::kQueryCreator).put(id));
  if (peers_.is_lost(creator)) fail_unless_begun(id, peers_.loss(creator, kCreating));
}

void OwnedValues::drop_ref(GlobalId id, PeerId holder) {
  MutexLock lock(mutex_);
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return;
  auto& refs = entry->second.refs;
  const auto count = refs.find(holder);
  if (count != refs.end() && --count->second == 0) refs.erase(count);
  if (!refs.empty()) return;
  std::shared_ptr<Slot> slot = std::move(entry->second.slot);
  entries_.erase(entry);
  lock.unlock();
  env_.discard(std::move(slot));
}

std::shared_ptr<Slot> OwnedValues::slot(GlobalId id) {
  const MutexLock lock(mutex_);
  return entries_.at(id).slot;
}

void OwnedValues::fail_unless_begun(GlobalId id, const Failure& failure) {
  MutexLock lock(mutex_);
  const auto entry = entries_.find(id);
  if (entry == entries_.end() || entry->second.creation_begun) return;
  std::shared_ptr<Slot> slot = entry->second.slot;
  lock.unlock();
  slot->fail(failure);
  env_.discard(std::move(slot));
}

void OwnedValues::on_lost(PeerId lost) {
  std::vector<GlobalId> orphans;
  std::vector<std::shared_ptr<Slot>> freed;
  {
    const MutexLock lock(mutex_);
    for (auto each = entries_.begin(); each != entries_.end();) {
      Entry& entry = each->second;
      // Values stay readable through this worker's own handles after it has stopped.
      if (lost != peers_.self().id) entry.refs.erase(lost);
      if (!entry.creation_begun && creator_of(each->first) == lost) orphans.push_back(each->first);
      if (entry.refs.empty()) freed.push_back(std::move(entry.slot));
      each = entry.refs.empty() ? entries_.erase(each) : std::next(each);
    }
  }
  for (const GlobalId id : orphans) fail_unless_begun(id, peers_.loss(lost, kCreating));
  if (!freed.empty()) env_.discard(std::move(freed));
}

size_t OwnedValues::size() {
  const MutexLock lock(mutex_);
  return entries_.size();
}

}  // namespace gradwire
