#include "rpc/inbound_call_table.h"

#include "rpc/invocation.h"

namespace gradwire {

void InboundCallTable::add(Invocation& invocation, TimePoint now) {
  Place& place = invocation.place;
  place.list_ = this;
  place.invocation_ = &invocation;
  place.arrival_ = now;
  const MutexLock lock(mutex_);
  place.earlier_ = ends_.earlier_;
  place.later_ = &ends_;
  place.earlier_->later_ = ends_.earlier_ = &place;
}

void InboundCallTable::Place::leave() {
  if (list_ == nullptr) return;
  const MutexLock lock(list_->mutex_);
  earlier_->later_ = later_;
  later_->earlier_ = earlier_;
}

std::vector<CallState> InboundCallTable::oldest(size_t most) {
  std::vector<CallState> calls;
  const MutexLock lock(mutex_);
  for (const Place* at = ends_.later_; at != &ends_ && calls.size() < most; at = at->later_) {
    const Invocation& invocation = *at->invocation_;
    if (invocation.has_ended()) continue;
    calls.push_back({invocation.caller(), invocation.number(),
                     std::string(invocation.request().name()), at->arrival_,
                     at->started_ ? CallState::Stage::kRunning : CallState::Stage::kQueued});
  }
  return calls;
}

}  // namespace gradwire
