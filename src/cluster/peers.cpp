#include "cluster/peers.h"

#include <algorithm>

#include "base/text.h"

namespace gradwire {
namespace {

bool may_name_others(std::string_view head) {
  return static_cast<MessageType>(head.front()) > MessageType::kMembers;
}

}  // namespace

Peers::Peers(const Environment& env, Network& network, MemberList member_list,
             Duration failure_timeout)
    : env_(env),
      network_(network),
      self_(member_list.members.at(member_list.self)),
      dynamic_(member_list.dynamic),
      failure_detector_(env.scheduler, router_, *this, failure_timeout) {
  for (Member& member : member_list.members) {
    const Member& added = add(std::move(member)).member;
    if (!dynamic_ || added.id == self_.id) directory_.publish(added);
  }
  handle(MessageType::kClose,
         [this](PeerId from, Reader&, Frame&) { disconnect(from, kPeerShutDown); });
  if (dynamic_)
    handle(MessageType::kMembers, [this](PeerId, Reader& in, Frame&) { on_members(in); });
}

void Peers::on_lost(std::function<void(PeerId)> callback) {
  lost_callbacks_.push_back(std::move(callback));
}

void Peers::start() {
  Writer greeting;
  self_.write(greeting);
  network_.start(self_.id, greeting.take(), *this);
  failure_detector_.start();
}

void Peers::stop() {
  network_.prepare_to_stop();  // before the Close messages, at which peers close their links
  stopping_ = true;
  std::vector<PeerId> linked;
  {
    const MutexLock lock(mutex_);
    if (stopped_) return;
    linked = linked_;
  }
  for (const PeerId id : linked) send(id, message(MessageType::kClose));
  network_.stop();

  std::vector<PeerId> ended;
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
    linked_.clear();
    for (auto& [id, each] : peers_) {
      if (!std::exchange(each.lost, true)) ended.push_back(id);
      if (!each.end_reason) each.end_reason = kSelfShutDown;
      each.links.clear();
    }
  }
  std::ranges::sort(ended);
  for (const PeerId id : ended) {
    for (const auto& callback : lost_callbacks_) callback(id);
  }
}

const Member& Peers::find(std::string_view name) {
  const MutexLock lock(mutex_);
  return directory_.find(name);
}

const Member& Peers::find(int rank) {
  const MutexLock lock(mutex_);
  return directory_.find(rank);
}

const Member& Peers::member(PeerId id) {
  MutexLock lock(mutex_);
  return peer(id).member;
}

std::vector<const Member*> Peers::members() {
  const MutexLock lock(mutex_);
  std::vector<const Member*> members = directory_.published();
  std::erase_if(members, [&](const Member* member) REQUIRES(mutex_) {
    const Peer& each = peers_.at(member->id);
    return dynamic_ && (each.end_reason || each.leaving);
  });
  return members;
}

Peers::Peer& Peers::peer(PeerId id) {
  if (const auto found = peers_.find(id); found != peers_.end()) return found->second;
  throw ProtocolError(concat("there is no member ", id));
}

/// Keeps the existing record, if that id has one.
Peers::Peer& Peers::add(Member member) {
  const PeerId id = member.id;
  if (const auto found = peers_.find(id); found != peers_.end()) return found->second;
  return peers_.emplace(id, Peer{directory_.add(std::move(member))}).first->second;
}

/// A message may name a newcomer that has yet to reach its receiver, so it follows the records of
/// all who joined after that. Under `mutex_`, no other thread's message can overtake them.
void Peers::send_new_members(Peer& target) {
  Writer head = message(MessageType::kMembers);
  const size_t empty = head.view().size();
  for (; target.records_sent < directory_.records().size(); ++target.records_sent) {
    const Member& member = directory_.records()[target.records_sent];
    if (member.id > target.member.id && member.id != self_.id) member.write(head);
  }
  if (head.view().size() > empty) target.links.front()->send({head.view()});
}

void Peers::on_members(Reader& in) {
  const MutexLock lock(mutex_);
  while (!in.at_end()) add(Member::read(in));
}

void Peers::admit(PeerId id) {
  MutexLock lock(mutex_);
  directory_.publish(peer(id).member);
  lock.unlock();
  if (on_admitted_) on_admitted_(id);
}

void Peers::note_leaving(PeerId id) {
  MutexLock lock(mutex_);
  peer(id).leaving = true;
}

bool Peers::takes_calls(PeerId id) {
  MutexLock lock(mutex_);
  const Peer& target = peer(id);
  return !target.lost && !target.leaving;
}

bool Peers::is_lost(PeerId id) {
  const MutexLock lock(mutex_);
  const auto found = peers_.find(id);
  return stopped_ || (found != peers_.end() && found->second.lost);
}

Failure Peers::loss(PeerId id, std::string_view operation) {
  MutexLock lock(mutex_);
  const Peer& lost = peer(id);
  return {Failure::Kind::kLost,
          concat("Lost worker '", lost.member.name, "' during ", operation, ": ",
                 lost.end_reason.value_or("it has left the job")),
          lost.member.name};
}

std::shared_ptr<Link> Peers::link_to(PeerId id, bool may_name_others) {
  MutexLock lock(mutex_);
  Peer& target = peer(id);
  if (target.end_reason) return nullptr;
  if (target.links.empty()) {
    target.links.push_back(network_.connect(id, target.member.address));
    linked_.push_back(id);
  }
  if (dynamic_ && may_name_others && target.records_sent < directory_.records().size())
    send_new_members(target);
  return target.links.front();
}

void Peers::send(PeerId to, FrameView frame) {
  const size_t size = size_of(frame);
  const Span span(env_.timeline, {TracePoint::Kind::kSend, to, 0, frame.head, size});
  if (to == self_.id) {
    if (!is_lost(to)) on_frame(to, copy(frame));
  } else if (const std::shared_ptr<Link> link = link_to(to, may_name_others(frame.head))) {
    stats_.with(to).sent.add(size);
    link->send(frame);
  }
}

void Peers::send(const Deferred& messages) {
  for (const auto& [to, head] : messages) send(to, head);
}

Frame Peers::copy(FrameView frame) {
  Frame copied{std::string(frame.head), {}};
  for (size_t i = 0; i < frame.blobs.size(); ++i) {
    const Blob& blob = copied.blobs.emplace_back(network_.allocate(frame.blobs[i].size()));
    copy_blob(frame.blobs[i], frame.source(i), blob.data());
  }
  return copied;
}

void Peers::send_copy(PeerId to, Frame frame) {
  if (to != self_.id) {
    std::vector<std::string_view> blobs;
    blobs.reserve(frame.blobs.size());
    for (const Blob& blob : frame.blobs) blobs.push_back(blob.view());
    send(to, {frame.head, blobs});
  } else if (!is_lost(to)) {
    const Span span(env_.timeline, {TracePoint::Kind::kSend, to, 0, frame.head, size_of(frame)});
    on_frame(to, std::move(frame));
  }
}

bool Peers::watch(PeerId id) {
  if (id != self_.id) link_to(id, false);
  return !is_lost(id);
}

std::string Peers::link_kind(PeerId id) {
  MutexLock lock(mutex_);
  const Peer& target = peer(id);
  return target.links.empty() ? "" : std::string(target.links.front()->kind());
}

std::vector<Peers::LinkState> Peers::links() {
  std::vector<LinkState> links;
  const MutexLock lock(mutex_);
  for (const auto& [id, each] : peers_) {
    const LinkStats::Flows& traffic = stats_.with(id);
    const bool used = traffic.sent.messages > 0 || traffic.received.messages > 0;
    if (id == self_.id || (each.links.empty() && !used)) continue;
    links.push_back({&each.member,
                     std::string(each.links.empty() ? "closed" : each.links.front()->kind()),
                     &traffic});
  }
  std::ranges::sort(links, {}, [](const LinkState& link) { return link.peer->id; });
  return links;
}

std::optional<std::string> Peers::end_reason(PeerId id) {
  const MutexLock lock(mutex_);
  const auto found = peers_.find(id);
  return found == peers_.end() ? std::nullopt : found->second.end_reason;
}

bool Peers::on_accept(PeerId id, std::string_view greeting, std::shared_ptr<Link> link) {
  Member member;
  try {
    Reader in(greeting);
    member = Member::read(in);
  } catch (const Error&) {
    return false;
  }
  const MutexLock lock(mutex_);
  if (member.id != id || id == self_.id || (!dynamic_ && !peers_.contains(id))) return false;
  Peer& dialer = add(member);
  if (dialer.end_reason || dialer.member.address != member.address) return false;
  if (dialer.links.empty()) linked_.push_back(id);
  dialer.links.push_back(std::move(link));
  return true;
}

std::string Peers::why_refused(PeerId id) {
  return end_reason(id).value_or(Listener::why_refused(id));
}

void Peers::on_frame(PeerId from, Frame frame) {
  const size_t size = size_of(frame);
  stats_.with(from).received.add(size);
  const Span span(env_.timeline, {TracePoint::Kind::kReceive, from, 0, frame.head, size});
  router_.dispatch(from, frame);
}

/// Closes the peer's links. It is lost when the last has delivered what it holds.
void Peers::disconnect(PeerId id, const std::string& reason) {
  MutexLock lock(mutex_);
  Peer& ending = peer(id);
  // The first reason stands, but a link may add to it. A shutdown replaces it: a second link that
  // was still in its handshake ends without a reason, and may be read first.
  if (reason == kPeerShutDown || reason.starts_with(ending.end_reason.value_or(""))) {
    ending.end_reason = reason;
  }
  for (const auto& link : ending.links) link->close(reason);
}

void Peers::on_closed(PeerId id, const Link& link, const std::string& reason) {
  disconnect(id, stopping_ ? kSelfShutDown : reason);
  {
    const MutexLock lock(mutex_);
    Peer& ending = peers_.at(id);
    std::erase_if(ending.links, [&](const auto& each) { return each.get() == &link; });
    // A peer that disconnects at this worker's Close lives, and no callback may tell others
    // otherwise. `stop` runs them once nothing can be sent.
    if (!ending.links.empty() || stopping_ || std::exchange(ending.lost, true)) return;
    std::erase(linked_, id);
  }
  for (const auto& callback : lost_callbacks_) callback(id);
}

std::optional<std::vector<FailureDetector::Counters>> Peers::read_counters() {
  const MutexLock lock(mutex_);
  if (stopped_) return std::nullopt;
  std::vector<FailureDetector::Counters> counters;
  counters.reserve(linked_.size());
  for (const PeerId id : linked_) {
    uint64_t received = 0;
    for (const auto& link : peers_.at(id).links) received += link->bytes_received();
    counters.push_back({id, received, stats_.with(id).sent.messages});
  }
  return counters;
}

}  // namespace gradwire
