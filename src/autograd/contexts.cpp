#include "autograd/contexts.h"

#include <algorithm>

#include "autograd/context_state.h"
#include "base/text.h"
#include "rpc/call_scope.h"

namespace gradwire {
namespace {

void refuse_nesting() {
  const GlobalId current = CallScope::current_context();
  if (current != 0 && !is_implicit(current)) {
    throw Error(concat("Already have an autograd context id for this thread: ", current,
                       ". Contexts cannot be nested"));
  }
}

}  // namespace

bool Contexts::LiveContexts::is_released(GlobalId id) const {
  return id < below && !std::ranges::binary_search(live, id);
}

Contexts::Contexts(const Environment& env, Peers& peers)
    : leases(env, peers), env_(env), peers_(peers) {
  peers.handle(MessageType::kSubscribe, [this](PeerId from, Reader& in, Frame&) {
    note_outgoing(from, in.get<GlobalId>());
  });
  peers.handle(MessageType::kRelease, [this](PeerId from, Reader& in, Frame&) {
    on_release_message(from, {in.get<uint64_t>(), in.get<GlobalId>(), in.get_list<GlobalId>()});
  });
  peers.on_lost([this](PeerId lost) {
    drop_if(lost, [](GlobalId) { return true; });
    unused_gradients.forget(lost);
    const MutexLock lock(mutex_);
    live_by_creator_.erase(lost);
  });
}

GlobalId Contexts::enter() {
  env_.refuse_if_inherited();
  refuse_nesting();
  const PeerId self = peers_.self().id;
  const MutexLock lock(mutex_);
  if (peers_.is_lost(self)) throw Error("cannot open a context: this worker has shut down");
  const GlobalId id = make_id(self, next_number_++);
  entries_.emplace(id, Entry{std::make_shared<ContextState>()});
  CallScope::exchange_context(id);
  return id;
}

void Contexts::leave(GlobalId id, GlobalId outer) {
  if (CallScope::current_context() == id) CallScope::exchange_context(outer);
  if (!env_.process.inherited()) release(id);
}

GlobalId Contexts::enter_implicit() {
  const GlobalId current = CallScope::current_context();
  if (current != 0 || !c10::GradMode::is_enabled()) return current;
  env_.refuse_if_inherited();
  const GlobalId id = implicit_context_of(peers_.self().id);
  const MutexLock lock(mutex_);
  if (!entries_.contains(id) && !peers_.is_lost(creator_of(id))) {
    entries_.emplace(id, Entry{std::make_shared<ContextState>()});
  }
  return CallScope::exchange_context(id);
}

GlobalId Contexts::attach(GlobalId id) {
  if (CallScope::current_context() != id) refuse_nesting();
  get(id);
  return CallScope::exchange_context(id);
}

void Contexts::release(GlobalId id) {
  MutexLock lock(mutex_);
  const auto entry = entries_.extract(id);
  if (!entry) return;
  const Writer snapshot = release_message();
  lock.unlock();
  on_release_(id);
  for (const PeerId peer : entry.mapped().subscribers) peers_.send(peer, snapshot);
}

Writer Contexts::release_message() {
  const GlobalId below = make_id(peers_.self().id, next_number_);
  std::vector<GlobalId> live;
  for (auto each = entries_.lower_bound(make_id(peers_.self().id, 0));
       each != entries_.end() && each->first < below; ++each) {
    live.push_back(each->first);
  }
  Writer snapshot = message(MessageType::kRelease);
  snapshot.put(++live_version_).put(below).put(live);
  return snapshot;
}

void Contexts::on_release_message(PeerId creator, LiveContexts snapshot) {
  {
    const MutexLock lock(mutex_);
    LiveContexts& latest = live_by_creator_[creator];
    if (snapshot.version > latest.version) latest = snapshot;
  }
  drop_if(creator, [&](GlobalId id) { return snapshot.is_released(id); });
}

void Contexts::drop_if(PeerId creator, const std::function<bool(GlobalId)>& released) {
  std::vector<GlobalId> ids;
  std::vector<std::shared_ptr<ContextState>> states;
  {
    const MutexLock lock(mutex_);
    auto each = entries_.lower_bound(make_id(creator, 0));
    while (each != entries_.end() && creator_of(each->first) == creator) {
      if (!released(each->first)) {
        ++each;
        continue;
      }
      ids.push_back(each->first);
      states.push_back(std::move(each->second.state));
      each = entries_.erase(each);
    }
  }
  for (const GlobalId id : ids) on_release_(id);
  if (!states.empty()) env_.discard(std::move(states));
}

/// False if the context is not here.
bool Contexts::note_message(GlobalId id) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(id);
  if (entry != entries_.end()) entry->second.state->weights.note_message();
  return entry != entries_.end();
}

void Contexts::note_outgoing(PeerId to, GlobalId id) {
  const PeerId self = peers_.self().id;
  if (creator_of(id) != self) {
    note_message(id);
    return;
  }
  if (to == self || is_implicit(id)) return;
  MutexLock lock(mutex_);
  if (const auto entry = entries_.find(id); entry != entries_.end()) {
    entry->second.subscribers.insert(to);
    return;
  }
  const Writer snapshot = release_message();
  lock.unlock();
  peers_.send(to, snapshot);
}

void Contexts::note_incoming(PeerId from, GlobalId id) {
  const PeerId creator = creator_of(id);
  if (creator == peers_.self().id || note_message(id) || !peers_.watch(creator)) return;
  {
    const MutexLock lock(mutex_);
    const auto snapshot = live_by_creator_.find(creator);
    if (snapshot != live_by_creator_.end() && snapshot->second.is_released(id)) return;
    if (peers_.is_lost(creator) || entries_.contains(id)) return;
    entries_.emplace(id, Entry{std::make_shared<ContextState>()});
  }
  if (from != creator && !is_implicit(id))
    peers_.send(creator, message(MessageType::kSubscribe).put(id));
}

std::shared_ptr<ContextState> Contexts::find(GlobalId id) {
  env_.refuse_if_inherited();
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(id);
  return entry == entries_.end() ? nullptr : entry->second.state;
}

std::shared_ptr<ContextState> Contexts::get(GlobalId id) {
  if (auto state = find(id)) return state;
  not_found(id).raise();
}

std::shared_ptr<ContextState> Contexts::state_of(const SendId& id) {
  return is_implicit(id.context) ? leases.state_of(id.id) : find(id.context);
}

bool Contexts::contains(GlobalId id) {
  const MutexLock lock(mutex_);
  return entries_.contains(id);
}

Failure Contexts::not_found(GlobalId id) const {
  if (is_implicit(id)) {
    return {.message = concat("Part of this graph has been freed on worker '", peers_.self().name,
                              "', because a worker that it went through has been lost")};
  }
  return {.message = concat("Could not find autograd context with id: ", id, " on worker '",
                            peers_.self().name,
                            "'. It has been left, or never came here. A backward pass must run "
                            "inside the context of its calls; detach tensors that outlive theirs")};
}

std::vector<std::pair<GlobalId, std::shared_ptr<ContextState>>> Contexts::all() {
  auto all = leases.all();
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : entries_) all.emplace_back(id, entry.state);
  return all;
}

size_t Contexts::size() {
  const size_t leased = leases.size();
  const MutexLock lock(mutex_);
  return leased + std::ranges::count_if(
                      entries_, [](const auto& entry) { return !is_implicit(entry.first); });
}

}  // namespace gradwire
