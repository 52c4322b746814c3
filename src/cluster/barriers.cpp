#include "cluster/barriers.h"

#include <algorithm>
#include <functional>

#include "base/text.h"

namespace gradwire {
namespace {

constexpr std::string_view kActivity = "a barrier or gather";

/// How long past its timeout a member waits to hear from the leader who is absent.
constexpr Duration kGrace = std::chrono::seconds(1);

/// It names no worker until `with_absent_member` does.
Failure timed_out(Duration timeout) {
  return {Failure::Kind::kTimeout,
          concat("RPC ran for more than its timeout of ", to_milliseconds(timeout),
                 " ms: ", kActivity, " was waiting for ")};
}

Failure with_absent_member(Failure timeout, const Member& absent) {
  timeout.worker = absent.name;
  timeout.message += concat("worker '", absent.name, "'");
  return timeout;
}

}  // namespace

Barriers::Barriers(const Environment& env, Peers& peers, WorkTracker& work_tracker)
    : env_(env), peers_(peers), work_tracker_(work_tracker) {
  peers.handle(MessageType::kBarrier,
               [this](PeerId from, Reader& in, Frame&) { on_message(from, in); });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

Writer Barriers::head(Step step, uint64_t ticket) {
  Writer out = message(MessageType::kBarrier);
  out.put(step).put(ticket);
  return out;
}

Writer Barriers::head(Step step, uint64_t ticket, const Id& barrier) {
  Writer out = head(step, ticket);
  out.put(barrier.topic).put(barrier.members);
  return out;
}

Writer Barriers::outcome(uint64_t ticket, uint64_t ack_ticket,
                         const std::optional<Failure>& failure, uint64_t next_topic) {
  Writer out = head(Step::kOutcome, ticket);
  out.put(ack_ticket).put(next_topic).put(failure.has_value());
  if (failure) failure->write(out);
  return out;
}

PeerId Barriers::first_absent(const Id& barrier, const Round& round) {
  // An open round always lacks one.
  return *std::ranges::find_if(barrier.members, [&](PeerId each) { return !round.contains(each); });
}

void Barriers::normalise(Id& barrier) const {
  env_.refuse_if_inherited();
  std::vector<PeerId>& members = barrier.members;
  std::ranges::sort(members);
  members.erase(std::ranges::unique(members).begin(), members.end());
  if (!std::ranges::binary_search(members, peers_.self().id)) {
    throw Error(
        concat("worker '", peers_.self().name, "' is not one of the workers that it waits for"));
  }
}

void Barriers::send_to_leader(Step step, const Id& barrier, uint64_t ticket,
                              const Failure& failure) {
  Writer out = head(step, ticket, barrier);
  failure.write(out);
  peers_.send(barrier.members.front(), out);
}

uint64_t Barriers::wait(Id barrier, Duration timeout, bool has_more) {
  normalise(barrier);
  const WorkTracker::Token token = work_tracker_.begin();
  const auto waiter = std::make_shared<Waiter>();
  waiter->leader = barrier.members.front();
  MutexLock lock(mutex_);
  const uint64_t ticket = next_ticket_++;
  if (!peers_.watch(waiter->leader)) waiter->outcome.fail(peers_.loss(waiter->leader, kActivity));
  waiters_[ticket] = waiter;
  lock.unlock();
  const auto leave = [&] {
    const MutexLock leaving(mutex_);
    waiters_.erase(ticket);
  };
  try {
    peers_.send(waiter->leader, head(Step::kArrive, ticket, barrier).put(has_more));
    await_outcome(barrier, ticket, *waiter, timeout);
  } catch (...) {
    leave();
    const std::string cause = env_.embedder.describe(std::current_exception()).message;
    const std::string& name = peers_.self().name;
    const Failure failure{
        Failure::Kind::kRemote,
        concat("worker '", name, "' gave up ", kActivity, ": ", cause.substr(0, cause.find('\n'))),
        name};
    send_to_leader(Step::kGiveUp, barrier, ticket, failure);
    throw;
  }
  leave();
  if (waiter->outcome.failure()) env_.embedder.raise(*waiter->outcome.failure());
  return waiter->outcome.value();
}

void Barriers::await_outcome(const Id& barrier, uint64_t ticket, Waiter& waiter, Duration timeout) {
  Scheduler& scheduler = env_.scheduler;
  const TimePoint deadline = deadline_after(scheduler.now(), timeout);
  if (!scheduler.wait(waiter.outcome.done(), deadline)) {
    const Failure late = timed_out(timeout);
    send_to_leader(Step::kGiveUp, barrier, ticket, late);
    scheduler.wait(waiter.outcome.done(), scheduler.now() + kGrace);
    waiter.outcome.fail(with_absent_member(late, peers_.member(waiter.leader)));
  }
  MutexLock lock(mutex_);
  if (waiter.unacknowledged.empty()) return;
  lock.unlock();
  // Were the leader to go on, it might exit before its messages have left.
  scheduler.wait(waiter.acknowledged, std::max(deadline, scheduler.now() + kGrace));
}

void Barriers::abandon(Id barrier, const Failure& failure) {
  normalise(barrier);
  send_to_leader(Step::kAbandon, barrier, /*ticket=*/0, failure);
}

std::vector<Barriers::Wait> Barriers::waits(size_t most) {
  const MutexLock lock(mutex_);
  std::vector<Wait> waits;
  for (const auto& [barrier, series] : led_) {
    for (const auto& [number, round] : series.open) {
      const PeerId absent = first_absent(barrier, round);
      for (const auto& [member, arrival] : round) {
        if (waits.size() == most) return waits;
        waits.push_back({member, absent, arrival.time});
      }
    }
  }
  return waits;
}

size_t Barriers::size() {
  const MutexLock lock(mutex_);
  size_t count = waiters_.size();
  for (const auto& [barrier, series] : led_) count += series.open.size();
  return count;
}

void Barriers::on_message(PeerId from, Reader& in) {
  const Step step = in.get_enum(Step::kAck);
  const auto ticket = in.get<uint64_t>();
  Peers::Deferred deferred;
  if (step == Step::kOutcome) {
    on_outcome(from, ticket, in);
  } else if (step == Step::kAck) {
    const MutexLock lock(mutex_);
    const auto found = waiters_.find(ticket);
    if (found != waiters_.end()) found->second->note_ack(from);
  } else {
    const Id barrier = read_id(from, in);
    const bool has_more = step == Step::kArrive && in.get<bool>();
    std::optional<Failure> failure;
    if (step != Step::kArrive) failure = Failure::read(in);
    const MutexLock lock(mutex_);
    if (step == Step::kGiveUp) {
      give_up(barrier, from, ticket, std::move(*failure), deferred);
    } else {
      arrive(barrier, from, {ticket, env_.scheduler.now(), has_more}, failure, deferred);
    }
  }
  peers_.send(deferred);
}

Barriers::Id Barriers::read_id(PeerId from, Reader& in) {
  Id barrier;
  barrier.topic = in.get<uint64_t>();
  const std::vector<PeerId>& members = barrier.members = in.get_list<PeerId>();
  if (std::ranges::adjacent_find(members, std::greater_equal()) != members.end() ||
      !std::ranges::binary_search(members, from) || members.front() != peers_.self().id) {
    throw ProtocolError("a barrier that is not the sender's, or not led here");
  }
  return barrier;
}

void Barriers::on_outcome(PeerId from, uint64_t ticket, Reader& in) {
  const auto ack_ticket = in.get<uint64_t>();
  const auto next_topic = in.get<uint64_t>();
  std::optional<Failure> failure;
  if (in.get<bool>()) failure = Failure::read(in);
  if (ack_ticket != 0) peers_.send(from, head(Step::kAck, ack_ticket));
  const MutexLock lock(mutex_);
  const auto found = waiters_.find(ticket);
  if (found == waiters_.end() || found->second->leader != from) return;
  Promise<uint64_t>& awaited = found->second->outcome;
  failure ? awaited.fail(std::move(*failure)) : awaited.succeed(next_topic);
}

void Barriers::arrive(const Id& barrier, PeerId from, const Arrival& arrival,
                      const std::optional<Failure>& failure, Peers::Deferred& deferred) {
  if (!led_.contains(barrier)) {
    for (const PeerId member : barrier.members) {
      if (peers_.watch(member)) continue;
      deferred.emplace_back(from, outcome(arrival.ticket, 0, peers_.loss(member, kActivity)));
      return;
    }
  }
  Series& series = led_[barrier];
  ++series.all_arrivals;
  const uint64_t number = series.arrivals[from]++;
  if (number == series.opened) series.open[series.opened++] = {};
  if (const auto round = series.open.find(number); round != series.open.end()) {
    round->second[from] = arrival;
    if (failure) series.last_failure = *failure;
    if (failure || round->second.size() == barrier.members.size()) {
      announce(series.open.extract(round).mapped(), failure, deferred);
    }
  } else {
    // It has ended without this member, so it has failed.
    deferred.emplace_back(from, outcome(arrival.ticket, 0, series.last_failure));
  }
  if (series.all_arrivals == series.opened * barrier.members.size()) led_.erase(barrier);
}

void Barriers::give_up(const Id& barrier, PeerId from, uint64_t ticket, Failure failure,
                       Peers::Deferred& deferred) {
  const auto found = led_.find(barrier);
  if (found == led_.end()) return;
  Series& series = found->second;
  const auto round = std::ranges::find_if(series.open, [&](const auto& each) {
    return each.second.contains(from) && each.second.at(from).ticket == ticket;
  });
  if (round == series.open.end()) return;
  if (failure.worker.empty()) {
    failure =
        with_absent_member(std::move(failure), peers_.member(first_absent(barrier, round->second)));
  }
  series.last_failure = failure;
  announce(series.open.extract(round).mapped(), failure, deferred);
}

void Barriers::announce(const Round& round, const std::optional<Failure>& failure,
                        Peers::Deferred& deferred) {
  const PeerId self = peers_.self().id;
  const auto own = round.contains(self) ? waiters_.find(round.at(self).ticket) : waiters_.end();
  const auto has_more = [](const auto& each) { return each.second.has_more; };
  const uint64_t next_topic = std::ranges::any_of(round, has_more) ? next_ticket_++ : 0;
  for (const auto& [member, arrival] : round) {
    const bool wants_ack = own != waiters_.end() && member != self && !peers_.is_lost(member);
    if (wants_ack) own->second->unacknowledged.insert(member);
    deferred.emplace_back(member,
                          outcome(arrival.ticket, wants_ack ? own->first : 0, failure, next_topic));
  }
}

void Barriers::on_lost(PeerId lost) {
  Peers::Deferred deferred;
  {
    const MutexLock lock(mutex_);
    for (auto each = led_.begin(); each != led_.end();) {
      if (!std::ranges::binary_search(each->first.members, lost)) {
        ++each;
        continue;
      }
      for (const auto& [number, round] : each->second.open) {
        announce(round, peers_.loss(lost, kActivity), deferred);
      }
      each = led_.erase(each);
    }
    for (const auto& [ticket, waiter] : waiters_) {
      if (waiter->leader == lost) waiter->outcome.fail(peers_.loss(lost, kActivity));
      waiter->note_ack(lost);
    }
  }
  peers_.send(deferred);
}

}  // namespace gradwire
