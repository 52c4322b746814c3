#include "autograd/pass.h"

namespace gradwire {

void Pass::deliver(Arrival arrival) {
  const std::lock_guard lock(mutex_);
  const GlobalId send = arrival.send;
  if (!inbox_.emplace(send, std::move(arrival)).second) {
    throw ProtocolError("a second gradient for one tensor");
  }
  arrival_order_.push_back(send);
  changed_.set();
}

Pass::Arrival Pass::take(GlobalId send) {
  Lock lock(mutex_);
  for (check(lock); !inbox_.contains(send); check(lock)) wait(lock);
  return std::move(inbox_.extract(send).mapped());
}

Pass::Arrival Pass::take_any() {
  Lock lock(mutex_);
  for (check(lock); arrival_order_.empty(); check(lock)) wait(lock);
  Arrival arrival = std::move(inbox_.extract(arrival_order_.front()).mapped());
  arrival_order_.pop_front();
  return arrival;
}

void Pass::fail(Failure failure) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = std::move(failure);
  changed_.set();
}

std::optional<Failure> Pass::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Pass::check() {
  check(Lock(mutex_));
}

void Pass::check(const Lock& /*lock*/) const {
  if (failure_) throw Stopped(failure_->message);
}

void Pass::depend_on(std::set<PeerId> peers, std::set<GlobalId> contexts) {
  const std::lock_guard lock(mutex_);
  peers_ = std::move(peers);
  contexts_ = std::move(contexts);
}

bool Pass::needs_peer(PeerId peer) {
  const std::lock_guard lock(mutex_);
  return peers_.contains(peer) || unfinished_.contains(peer);
}

bool Pass::needs_context(GlobalId context) {
  const std::lock_guard lock(mutex_);
  return contexts_.contains(context);
}

void Pass::expect(PeerId peer) {
  const std::lock_guard lock(mutex_);
  unfinished_.insert(peer);
}

void Pass::note_finished(PeerId peer) {
  const std::lock_guard lock(mutex_);
  unfinished_.erase(peer);
  changed_.set();
}

std::set<PeerId> Pass::take_peers_to_abort() {
  const std::lock_guard lock(mutex_);
  return std::exchange(aborted_, true) ? std::set<PeerId>() : unfinished_;
}

void Pass::await_peers() {
  Lock lock(mutex_);
  for (check(lock); !unfinished_.empty(); check(lock)) wait(lock);
}

void Pass::await_aborted_peers() {
  Lock lock(mutex_);
  while (!unfinished_.empty() && !timed_out_) wait(lock);
}

void Pass::wait(Lock& lock) {
  changed_.reset();
  timed_out_ = true;  // stays so if the wait is interrupted
  lock.unlock();
  const Span span(env_.timeline, {TracePoint::Kind::kWait});
  const bool in_time = env_.scheduler.wait(changed_, deadline_after(env_.scheduler.now(), timeout));
  lock.lock();
  timed_out_ = !in_time;
  if (!in_time && !failure_) failure_ = timed_out(unfinished_);
}

}  // namespace gradwire
