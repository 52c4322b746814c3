#include "rref/ref_count_batcher.h"

namespace gradwire {
namespace {

constexpr Duration kDelay = std::chrono::milliseconds(2);
constexpr size_t kLargestBatch = 1024;

}  // namespace

RefCountBatcher::RefCountBatcher(const Environment& env, Peers& peers, OwnedValues& values,
                                 std::function<void(PeerId, uint64_t)> delivered)
    : env_(env), peers_(peers), values_(values), delivered_(std::move(delivered)) {
  peers.handle(MessageType::kRefCounts,
               [this](PeerId from, Reader& in, Frame&) { on_ref_counts(from, in); });
  peers.handle(MessageType::kRefCountsAck,
               [this](PeerId from, Reader&, Frame&) { on_confirmed(from); });
  peers.on_lost([this](PeerId lost) {
    MutexLock lock(mutex_);
    const auto queue = queues_.extract(lost);
    lock.unlock();  // before its tokens go
  });
}

uint64_t RefCountBatcher::add(PeerId owner, GlobalId id) {
  const MutexLock lock(mutex_);
  if (peers_.is_lost(owner)) return 0;
  OwnerQueue& queue = queues_[owner];
  queue.added.push_back(id);
  return queue.batches_sent + 1;
}

void RefCountBatcher::flush(PeerId to) {
  const MutexLock lock(mutex_);
  if (const auto queue = queues_.find(to); queue != queues_.end()) send(to, queue->second);
}

void RefCountBatcher::drop(PeerId owner, GlobalId id) {
  queue(owner, &OwnerQueue::dropped, id);
}

void RefCountBatcher::acknowledge(PeerId sender, uint64_t transfer) {
  queue(sender, &OwnerQueue::acknowledged, transfer);
}

void RefCountBatcher::queue(PeerId to, std::vector<uint64_t> OwnerQueue::*list, uint64_t item) {
  const MutexLock lock(mutex_);
  if (peers_.is_lost(to)) return;
  OwnerQueue& queue = queues_[to];
  (queue.*list).push_back(item);
  if ((queue.*list).size() >= kLargestBatch) {
    send(to, queue);
  } else if (!std::exchange(queue.timer_set, true)) {
    env_.scheduler.at(env_.scheduler.now() + kDelay, [this, to] { flush(to); });
  }
}

void RefCountBatcher::send(PeerId to, OwnerQueue& queue) {
  queue.timer_set = false;
  if (queue.added.empty() && queue.dropped.empty() && queue.acknowledged.empty()) return;
  if (!queue.added.empty()) ++queue.batches_sent;
  peers_.send(to, message(MessageType::kRefCounts)
                      .put(std::exchange(queue.added, {}))
                      .put(std::exchange(queue.dropped, {}))
                      .put(std::exchange(queue.acknowledged, {})));
}

/// Adds come first, since a batch may add and drop the same reference.
void RefCountBatcher::on_ref_counts(PeerId from, Reader& in) {
  const auto added = in.get_list<GlobalId>();
  for (const GlobalId id : added) values_.add_ref(id, from);
  if (!added.empty()) peers_.send(from, message(MessageType::kRefCountsAck));
  for (const GlobalId id : in.get_list<GlobalId>()) values_.drop_ref(id, from);
  for (const uint64_t transfer : in.get_list<uint64_t>()) delivered_(from, transfer);
}

void RefCountBatcher::on_confirmed(PeerId from) {
  std::vector<std::shared_ptr<void>> tokens;  // dropped after the lock is released
  const MutexLock lock(mutex_);
  const auto found = queues_.find(from);
  if (found == queues_.end()) return;
  OwnerQueue& queue = found->second;
  ++queue.batches_confirmed;
  while (!queue.tokens.empty() && queue.tokens.begin()->first <= queue.batches_confirmed) {
    tokens.push_back(std::move(queue.tokens.extract(queue.tokens.begin()).mapped()));
  }
}

void RefCountBatcher::keep_until_confirmed(PeerId owner, uint64_t batch,
                                           std::shared_ptr<void> token) {
  const MutexLock lock(mutex_);
  const auto found = queues_.find(owner);
  if (found == queues_.end() || found->second.batches_confirmed >= batch) return;
  found->second.tokens.emplace(batch, std::move(token));
}

bool RefCountBatcher::is_confirmed(PeerId owner, uint64_t batch) {
  const MutexLock lock(mutex_);
  const auto found = queues_.find(owner);
  return found != queues_.end() && found->second.batches_confirmed >= batch;
}

}  // namespace gradwire
