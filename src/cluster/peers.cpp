#include "cluster/peers.h"

#include <algorithm>

#include "base/text.h"

namespace gradwire {
namespace {

const char* const kStopped = "this worker has shut down";

/// A peer's Ping may wait for long behind the rest of what it sends. So after this many ticks in
/// which it was heard and got nothing, it gets a Pong unasked.
constexpr int kMostMuteTicks = 2;

Duration tick_interval(Duration failure_timeout) {
  return std::min<Duration>(failure_timeout / 16, std::chrono::seconds(1));
}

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
      failure_timeout_(failure_timeout) {
  for (Member& member : member_list.members) {
    const Member& added = add(std::move(member)).member;
    if (!dynamic_ || added.id == self_.id) index(added);
  }
  handle(MessageType::kPing,
         [this](PeerId from, Reader&, Frame&) { send(from, message(MessageType::kPong)); });
  handle(MessageType::kPong, [](PeerId, Reader&, Frame&) {});
  handle(MessageType::kClose,
         [this](PeerId from, Reader&, Frame&) { end(from, "it has shut down"); });
  if (dynamic_)
    handle(MessageType::kMembers, [this](PeerId, Reader& in, Frame&) { on_members(in); });
}

void Peers::handle(MessageType type, Handler handler) {
  handlers_[static_cast<size_t>(type)] = std::move(handler);
}

void Peers::on_lost(std::function<void(PeerId)> routine) {
  lost_routines_.push_back(std::move(routine));
}

void Peers::start() {
  Writer greeting;
  self_.write(greeting);
  network_.start(self_.id, greeting.take(), *this);
  if (failure_timeout_ > Duration::zero()) tick();
}

void Peers::stop() {
  network_.prepare_to_stop();  // before the Close messages, at which peers hang up
  stopping_ = true;
  std::vector<PeerId> linked;
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    linked = linked_;
  }
  for (const PeerId id : linked) send(id, message(MessageType::kClose));
  network_.stop();

  std::vector<PeerId> ended;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    linked_.clear();
    for (auto& [id, each] : peers_) {
      if (!std::exchange(each.lost, true)) ended.push_back(id);
      if (!each.end_reason) each.end_reason = kStopped;
      each.links.clear();
    }
  }
  std::ranges::sort(ended);
  for (const PeerId id : ended) {
    for (const auto& routine : lost_routines_) routine(id);
  }
}

const Member& Peers::find(std::string_view name) {
  const std::lock_guard lock(mutex_);
  if (const auto found = by_name_.find(name); found != by_name_.end()) return *found->second;
  constexpr size_t kMostListed = 8;
  std::string known;
  size_t count = 0;
  for (const auto& [other, member] : by_name_) {
    if (++count <= kMostListed) known += concat(count > 1 ? ", " : "", other);
  }
  throw Error(concat("Unknown destination worker '", name, "'; the job has ", known,
                     count > kMostListed ? " and more" : ""));
}

const Member& Peers::find(int rank) {
  const std::lock_guard lock(mutex_);
  if (const auto found = by_rank_.find(rank); found != by_rank_.end()) return *found->second;
  throw Error(concat("Unknown destination worker: nobody has rank ", rank));
}

const Member& Peers::member(PeerId id) {
  Lock lock(mutex_);
  return peer(id, lock).member;
}

std::vector<const Member*> Peers::members() {
  const std::lock_guard lock(mutex_);
  std::vector<const Member*> members;
  for (const auto& [name, member] : by_name_) {
    const Peer& each = peers_.at(member->id);
    if (!dynamic_ || !(each.end_reason || each.leaving)) members.push_back(member);
  }
  std::ranges::sort(members, {}, &Member::id);
  return members;
}

Peers::Peer& Peers::peer(PeerId id, const Lock& /*lock*/) {
  if (const auto found = peers_.find(id); found != peers_.end()) return found->second;
  throw ProtocolError(concat("there is no member ", id));
}

/// Keeps what it knows of that id already. Needs `mutex_`.
Peers::Peer& Peers::add(Member member) {
  const PeerId id = member.id;
  const auto [entry, added] = peers_.try_emplace(id, Peer{std::move(member)});
  if (added && dynamic_) known_.push_back(&entry->second.member);
  return entry->second;
}

/// A message may name a newcomer that has yet to reach its receiver, so it follows the records of
/// all who joined after that. Needs `mutex_`, or another thread's message could overtake them.
void Peers::introduce(Peer& target) {
  Writer head = message(MessageType::kMembers);
  const size_t empty = head.view().size();
  for (; target.introduced < known_.size(); ++target.introduced) {
    const Member& member = *known_[target.introduced];
    if (member.id > target.member.id && member.id != self_.id) member.write(head);
  }
  if (head.view().size() > empty) target.links.front()->send({head.view()});
}

void Peers::on_members(Reader& in) {
  const std::lock_guard lock(mutex_);
  while (!in.at_end()) add(Member::read(in));
}

void Peers::index(const Member& member) {
  for (const Member** entry : {&by_name_[member.name], &by_rank_[member.rank]}) {
    if (*entry == nullptr || (*entry)->id < member.id) *entry = &member;
  }
}

void Peers::admit(PeerId id) {
  Lock lock(mutex_);
  index(peer(id, lock).member);
  lock.unlock();
  if (on_admitted_) on_admitted_(id);
}

void Peers::note_leaving(PeerId id) {
  Lock lock(mutex_);
  peer(id, lock).leaving = true;
}

bool Peers::takes_calls(PeerId id) {
  Lock lock(mutex_);
  const Peer& target = peer(id, lock);
  return !target.lost && !target.leaving;
}

bool Peers::is_lost(PeerId id) {
  const std::lock_guard lock(mutex_);
  const auto found = peers_.find(id);
  return stopped_ || (found != peers_.end() && found->second.lost);
}

Failure Peers::loss(PeerId id, std::string_view operation) {
  Lock lock(mutex_);
  const Peer& lost = peer(id, lock);
  return {Failure::Kind::kLost,
          concat("Lost worker '", lost.member.name, "' during ", operation, ": ",
                 lost.end_reason.value_or("it has left the job")),
          lost.member.name};
}

std::shared_ptr<Link> Peers::link_to(PeerId id, bool may_name_others) {
  Lock lock(mutex_);
  Peer& target = peer(id, lock);
  if (target.end_reason) return nullptr;
  if (target.links.empty()) {
    target.links.push_back(network_.connect(id, target.member.address));
    linked_.push_back(id);
  }
  if (target.introduced < known_.size() && may_name_others) introduce(target);
  return target.links.front();
}

void Peers::send(PeerId to, FrameView frame) {
  const size_t size = size_of(frame);
  const Span span(env_.timeline, {Mark::Kind::kSend, to, 0, frame.head, size});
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
    const Span span(env_.timeline, {Mark::Kind::kSend, to, 0, frame.head, size_of(frame)});
    on_frame(to, std::move(frame));
  }
}

bool Peers::watch(PeerId id) {
  if (id != self_.id) link_to(id, false);
  return !is_lost(id);
}

std::string Peers::link_kind(PeerId id) {
  Lock lock(mutex_);
  const Peer& target = peer(id, lock);
  return target.links.empty() ? "" : std::string(target.links.front()->kind());
}

std::vector<Peers::LinkState> Peers::links() {
  std::vector<LinkState> links;
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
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
  const Span span(env_.timeline, {Mark::Kind::kReceive, from, 0, frame.head, size});
  Reader in(frame.head);
  const Handler& handler = handlers_[static_cast<size_t>(in.get_enum(kLastMessageType))];
  if (!handler) throw ProtocolError("a kind that this worker does not serve");
  handler(from, in, frame);
}

/// Closes the peer's links. It is lost when the last has delivered what it holds.
void Peers::end(PeerId id, const std::string& reason) {
  Lock lock(mutex_);
  Peer& ending = peer(id, lock);
  // The first reason stands, but a link may add to it.
  if (reason.starts_with(ending.end_reason.value_or(""))) ending.end_reason = reason;
  for (const auto& link : ending.links) link->close(reason);
}

void Peers::on_closed(PeerId id, const Link& link, const std::string& reason) {
  end(id, stopping_ ? kStopped : reason);
  {
    const std::lock_guard lock(mutex_);
    Peer& ending = peers_.at(id);
    std::erase_if(ending.links, [&](const auto& each) { return each.get() == &link; });
    // One that hangs up at this worker's Close lives, and no routine may tell others otherwise.
    // `stop` runs them once nothing can be sent.
    if (!ending.links.empty() || stopping_ || std::exchange(ending.lost, true)) return;
    std::erase(linked_, id);
  }
  for (const auto& routine : lost_routines_) routine(id);
}

/// Counts silence in ticks, not in time, so that a worker that was itself stopped for a while
/// does not wake up to declare the others dead.
void Peers::tick() {
  const Duration interval = tick_interval(failure_timeout_);
  Deferred signs_of_life;
  std::vector<PeerId> dead;
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    for (const PeerId id : linked_) {
      Peer& each = peers_.at(id);
      uint64_t heard = 0;
      for (const auto& link : each.links) heard += link->bytes_received();
      each.ticks_since_receive =
          std::exchange(each.bytes_heard, heard) == heard ? each.ticks_since_receive + 1 : 0;
      const uint64_t sent = stats_.with(id).sent.messages;
      each.ticks_since_send =
          std::exchange(each.messages_sent, sent) == sent ? each.ticks_since_send + 1 : 0;
      if ((each.ticks_since_receive + 1) * interval >= failure_timeout_) {
        dead.push_back(id);
      } else if (each.ticks_since_receive > 0) {
        signs_of_life.emplace_back(id, message(MessageType::kPing));
      } else if (each.ticks_since_send >= kMostMuteTicks) {
        signs_of_life.emplace_back(id, message(MessageType::kPong));
      }
    }
  }
  send(signs_of_life);
  for (const PeerId id : dead) {
    end(id, concat("it was silent for the failure timeout of ", to_milliseconds(failure_timeout_),
                   " ms"));
  }
  env_.scheduler.at(env_.scheduler.now() + interval, [this] { tick(); });
}

}  // namespace gradwire
