#include "autograd/pass.h"

namespace gradwire {

template <class IsDone>
void Pass::wait_until(const IsDone& is_done) {
  MutexLock lock(mutex_);
  while (!is_done()) {
    changed_.reset();
    timed_out_ = true;  // stays so if the wait is interrupted
    lock.unlock();
    const Span span(env_.timeline, {TracePoint::Kind::kWait});
    const bool in_time =
        env_.scheduler.wait(changed_, deadline_after(env_.scheduler.now(), timeout));
    lock.lock();
    timed_out_ = !in_time;
    if (!in_time && !failure_) failure_ = timed_out(unfinished_);
  }
}

void Pass::deliver(Arrival arrival) {
  const MutexLock lock(mutex_);
  const GlobalId send = arrival.send;
  if (!inbox_.emplace(send, std::move(arrival)).second) {
    throw ProtocolError("a second gradient for one tensor");
  }
  arrival_order_.push_back(send);
  changed_.set();
}

Pass::Arrival Pass::take(GlobalId send) {
  Inbox::node_type entry;
  wait_until([&] {
    mutex_.assume_held();
    throw_if_failed();
    entry = inbox_.extract(send);
    return !entry.empty();
  });
  return std::move(entry.mapped());
}

Pass::Arrival Pass::take_any() {
  Inbox::node_type entry;
  wait_until([&] {
    mutex_.assume_held();
    throw_if_failed();
    if (arrival_order_.empty()) return false;
    entry = inbox_.extract(arrival_order_.front());
    arrival_order_.pop_front();
    return true;
  });
  return std::move(entry.mapped());
}

void Pass::fail(Failure failure) {
  const MutexLock lock(mutex_);
  if (failure_) return;
  failure_ = std::move(failure);
  changed_.set();
}

std::optional<Failure> Pass::failure() {
  const MutexLock lock(mutex_);
  return failure_;
}

void Pass::check() {
  const MutexLock lock(mutex_);
  throw_if_failed();
}

void Pass::throw_if_failed() const {
  if (failure_) throw Stopped(failure_->message);
}

void Pass::depend_on(std::set<PeerId> peers, std::set<GlobalId> contexts) {
  const MutexLock lock(mutex_);
  peers_ = std::move(peers);
  contexts_ = std::move(contexts);
}

bool Pass::needs_peer(PeerId peer) {
  const MutexLock lock(mutex_);
  return peers_.contains(peer) || unfinished_.contains(peer);
}

bool Pass::needs_context(GlobalId context) {
  const MutexLock lock(mutex_);
  return contexts_.contains(context);
}

void Pass::expect(PeerId peer) {
  const MutexLock lock(mutex_);
  unfinished_.insert(peer);
}

void Pass::note_finished(PeerId peer) {
  const MutexLock lock(mutex_);
  unfinished_.erase(peer);
  changed_.set();
}

std::set<PeerId> Pass::take_peers_to_abort() {
  const MutexLock lock(mutex_);
  return std::exchange(aborted_, true) ? std::set<PeerId>() : unfinished_;
}

void Pass::await_peers() {
  wait_until([this] {
    mutex_.assume_held();
    throw_if_failed();
    return unfinished_.empty();
  });
}

void Pass::await_aborted_peers() {
  wait_until([this] {
    mutex_.assume_held();
    return unfinished_.empty() || timed_out_;
  });
}

}  // namespace gradwire
