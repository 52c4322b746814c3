#include "rref/share_mail.h"

namespace gradwire {
namespace {

constexpr Duration kDelay = std::chrono::milliseconds(2);
constexpr size_t kLargestBatch = 1024;

}  // namespace

ShareMail::ShareMail(const Environment& env, Peers& peers, OwnedValues& values,
                     std::function<void(PeerId, uint64_t)> delivered)
    : env_(env), peers_(peers), values_(values), delivered_(std::move(delivered)) {
  peers.handle(Kind::kShares, [this](PeerId from, Reader& in, Frame&) { on_shares(from, in); });
  peers.handle(Kind::kSharesNoted, [this](PeerId from, Reader&, Frame&) { on_noted(from); });
  peers.on_lost([this](PeerId lost) {
    std::unique_lock lock(mutex_);
    const auto outbox = outboxes_.extract(lost);
    lock.unlock();  // before its tokens go
  });
}

uint64_t ShareMail::add(PeerId owner, GlobalId id) {
  const std::lock_guard lock(mutex_);
  if (peers_.is_lost(owner)) return 0;
  Outbox& outbox = outboxes_[owner];
  outbox.added.push_back(id);
  return outbox.batches_sent + 1;
}

void ShareMail::flush(PeerId to) {
  const std::lock_guard lock(mutex_);
  if (const auto outbox = outboxes_.find(to); outbox != outboxes_.end()) send(to, outbox->second);
}

void ShareMail::drop(PeerId owner, GlobalId id) {
  queue(owner, &Outbox::dropped, id);
}

void ShareMail::acknowledge(PeerId sender, uint64_t transfer) {
  queue(sender, &Outbox::acknowledged, transfer);
}

void ShareMail::queue(PeerId to, std::vector<uint64_t> Outbox::*list, uint64_t item) {
  const std::lock_guard lock(mutex_);
  if (peers_.is_lost(to)) return;
  Outbox& outbox = outboxes_[to];
  (outbox.*list).push_back(item);
  if ((outbox.*list).size() >= kLargestBatch) {
    send(to, outbox);
  } else if (!std::exchange(outbox.timer_set, true)) {
    env_.scheduler.at(env_.scheduler.now() + kDelay, [this, to] { flush(to); });
  }
}

void ShareMail::send(PeerId to, Outbox& outbox) {
  outbox.timer_set = false;
  if (outbox.added.empty() && outbox.dropped.empty() && outbox.acknowledged.empty()) return;
  if (!outbox.added.empty()) ++outbox.batches_sent;
  peers_.send(to, message(Kind::kShares)
                      .put(std::exchange(outbox.added, {}))
                      .put(std::exchange(outbox.dropped, {}))
                      .put(std::exchange(outbox.acknowledged, {})));
}

/// Adds come first, since a batch may add and drop the same share.
void ShareMail::on_shares(PeerId from, Reader& in) {
  const auto added = in.get_list<GlobalId>();
  for (const GlobalId id : added) values_.add_share(id, from);
  if (!added.empty()) peers_.send(from, message(Kind::kSharesNoted));
  for (const GlobalId id : in.get_list<GlobalId>()) values_.drop_share(id, from);
  for (const uint64_t transfer : in.get_list<uint64_t>()) delivered_(from, transfer);
}

void ShareMail::on_noted(PeerId from) {
  std::vector<std::shared_ptr<void>> tokens;  // dropped after the lock is released
  const std::lock_guard lock(mutex_);
  const auto found = outboxes_.find(from);
  if (found == outboxes_.end()) return;
  Outbox& outbox = found->second;
  ++outbox.batches_noted;
  while (!outbox.tokens.empty() && outbox.tokens.begin()->first <= outbox.batches_noted) {
    tokens.push_back(std::move(outbox.tokens.extract(outbox.tokens.begin()).mapped()));
  }
}

void ShareMail::keep_until_noted(PeerId owner, uint64_t batch, std::shared_ptr<void> token) {
  const std::lock_guard lock(mutex_);
  const auto outbox = outboxes_.find(owner);
  if (outbox == outboxes_.end() || outbox->second.batches_noted >= batch) return;
  outbox->second.tokens.emplace(batch, std::move(token));
}

bool ShareMail::is_noted(PeerId owner, uint64_t batch) {
  const std::lock_guard lock(mutex_);
  const auto outbox = outboxes_.find(owner);
  return outbox != outboxes_.end() && outbox->second.batches_noted >= batch;
}

}  // namespace gradwire
