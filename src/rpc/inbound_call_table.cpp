#include "rpc/inbound_call_table.h"

#include "rpc/invocation.h"

namespace gradwire {

void InboundCallTable::add(Invocation& invocation, TimePoint now) {
  ListNode& node = invocation.list_node;
  node.list_ = this;
  node.invocation_ = &invocation;
  node.arrival_ = now;
  const MutexLock lock(mutex_);
  node.previous_ = sentinel_.previous_;
  node.next_ = &sentinel_;
  node.previous_->next_ = sentinel_.previous_ = &node;
}

void InboundCallTable::ListNode::leave() {
  if (list_ == nullptr) return;
  const MutexLock lock(list_->mutex_);
  previous_->next_ = next_;
  next_->previous_ = previous_;
}

std::vector<CallState> InboundCallTable::oldest(size_t most) {
  std::vector<CallState> calls;
  const MutexLock lock(mutex_);
  for (const ListNode* at = sentinel_.next_; at != &sentinel_ && calls.size() < most;
       at = at->next_) {
    const Invocation& invocation = *at->invocation_;
    if (invocation.has_ended()) continue;
    calls.push_back({invocation.caller(), invocation.number(),
                     std::string(invocation.request().name()), at->arrival_,
                     at->started_ ? CallState::Stage::kRunning : CallState::Stage::kQueued});
  }
  return calls;
}

}  // namespace gradwire
