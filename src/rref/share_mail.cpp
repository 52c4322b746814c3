#include "rref/share_mail.h"

namespace gradwire {
namespace {

constexpr Duration kDelay = std::chrono::milliseconds(2);
constexpr size_t kLargestBatch = 1024;

}  // namespace

ShareMail::ShareMail(const Environment& env, Peers& peers, OwnedValues& values,
                     std::function<void(PeerId, uint64_t)> delivered)
    : env_(env), peers_(peers), values_(values), delivered_(std::move(delivered)) {
  peers.handle(MessageType::kRefCounts,
               [this](PeerId from, Reader& in, Frame&) { on_shares(from, in); });
  peers.handle(MessageType::kRefCountsAck,
               [this](PeerId from, Reader&, Frame&) { on_noted(from); });
  peers.on_lost([this](PeerId lost) {
    std::unique_lock lock(mutex_);
    const auto mailbox = mailboxes_.extract(lost);
    lock.unlock();  // before its tokens go
  });
}

uint64_t ShareMail::add(PeerId owner, GlobalId id) {
  const std::lock_guard lock(mutex_);
  if (peers_.is_lost(owner)) return 0;
  Mailbox& mailbox = mailboxes_[owner];
  mailbox.added.push_back(id);
  return mailbox.batches_sent + 1;
}

void ShareMail::flush(PeerId to) {
  const std::lock_guard lock(mutex_);
  if (const auto mailbox = mailboxes_.find(to); mailbox != mailboxes_.end())
    send(to, mailbox->second);
}

void ShareMail::drop(PeerId owner, GlobalId id) {
  queue(owner, &Mailbox::dropped, id);
}

void ShareMail::acknowledge(PeerId sender, uint64_t transfer) {
  queue(sender, &Mailbox::acknowledged, transfer);
}

void ShareMail::queue(PeerId to, std::vector<uint64_t> Mailbox::*list, uint64_t item) {
  const std::lock_guard lock(mutex_);
  if (peers_.is_lost(to)) return;
  Mailbox& mailbox = mailboxes_[to];
  (mailbox.*list).push_back(item);
  if ((mailbox.*list).size() >= kLargestBatch) {
    send(to, mailbox);
  } else if (!std::exchange(mailbox.timer_set, true)) {
    env_.scheduler.at(env_.scheduler.now() + kDelay, [this, to] { flush(to); });
  }
}

void ShareMail::send(PeerId to, Mailbox& mailbox) {
  mailbox.timer_set = false;
  if (mailbox.added.empty() && mailbox.dropped.empty() && mailbox.acknowledged.empty()) return;
  if (!mailbox.added.empty()) ++mailbox.batches_sent;
  peers_.send(to, message(MessageType::kRefCounts)
                      .put(std::exchange(mailbox.added, {}))
                      .put(std::exchange(mailbox.dropped, {}))
                      .put(std::exchange(mailbox.acknowledged, {})));
}

/// Adds come first, since a batch may add and drop the same share.
void ShareMail::on_shares(PeerId from, Reader& in) {
  const auto added = in.get_list<GlobalId>();
  for (const GlobalId id : added) values_.add_share(id, from);
  if (!added.empty()) peers_.send(from, message(MessageType::kRefCountsAck));
  for (const GlobalId id : in.get_list<GlobalId>()) values_.drop_share(id, from);
  for (const uint64_t transfer : in.get_list<uint64_t>()) delivered_(from, transfer);
}

void ShareMail::on_noted(PeerId from) {
  std::vector<std::shared_ptr<void>> tokens;  // dropped after the lock is released
  const std::lock_guard lock(mutex_);
  const auto found = mailboxes_.find(from);
  if (found == mailboxes_.end()) return;
  Mailbox& mailbox = found->second;
  ++mailbox.batches_noted;
  while (!mailbox.tokens.empty() && mailbox.tokens.begin()->first <= mailbox.batches_noted) {
    tokens.push_back(std::move(mailbox.tokens.extract(mailbox.tokens.begin()).mapped()));
  }
}

void ShareMail::keep_until_noted(PeerId owner, uint64_t batch, std::shared_ptr<void> token) {
  const std::lock_guard lock(mutex_);
  const auto mailbox = mailboxes_.find(owner);
  if (mailbox == mailboxes_.end() || mailbox->second.batches_noted >= batch) return;
  mailbox->second.tokens.emplace(batch, std::move(token));
}

bool ShareMail::is_noted(PeerId owner, uint64_t batch) {
  const std::lock_guard lock(mutex_);
  const auto mailbox = mailboxes_.find(owner);
  return mailbox != mailboxes_.end() && mailbox->second.batches_noted >= batch;
}

}  // namespace gradwire
