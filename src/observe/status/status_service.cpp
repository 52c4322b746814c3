#include "observe/status/status_service.h"

#include "autograd/backward.h"
#include "base/text.h"
#include "cluster/barriers.h"
#include "observe/members_by_rank.h"
#include "rref/references.h"

namespace gradwire {
namespace {

constexpr size_t kMostCallsReported = 1000;
constexpr size_t kLongestFunction = 1024;

CallStatus::State state_of(CallState::Stage stage) {
  switch (stage) {
    case CallState::Stage::kHeldBack:
      return CallStatus::State::kHeldBack;
    case CallState::Stage::kSent:
      return CallStatus::State::kSent;
    case CallState::Stage::kQueued:
      return CallStatus::State::kQueued;
    case CallState::Stage::kRunning:
      break;
  }
  return CallStatus::State::kRunning;
}

StatusReport::Entry entry_of(const CallState& call, const Member& caller, const Member& callee,
                             TimePoint now) {
  return {caller.id,
          call.number,
          {caller.name, callee.name, call.function.substr(0, kLongestFunction),
           state_of(call.stage), now - call.since, call.abandoned}};
}

}  // namespace

StatusService::StatusService(const Environment& env, Peers& peers, const Sources& sources)
    : env_(env), peers_(peers), sources_(sources) {
  peers.handle(MessageType::kQueryStatus, [this](PeerId from, Reader& in, Frame&) {
    Writer answer = message(MessageType::kStatus);
    answer.put(in.get<uint64_t>());
    report().write(answer);
    peers_.send(from, answer);
  });
  peers.handle(MessageType::kStatus,
               [this](PeerId from, Reader& in, Frame&) { on_report(from, in); });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

Status StatusService::gather(Duration timeout) {
  env_.refuse_if_inherited();
  const TimePoint deadline = deadline_after(env_.scheduler.now(), timeout);
  const std::vector<const Member*> members = members_by_rank(peers_);
  const auto query = std::make_shared<Query>();
  for (const Member* member : members) query->awaited.insert(member->id);
  MutexLock lock(mutex_);
  const uint64_t number = next_number_++;
  queries_.emplace(number, query);
  lock.unlock();

  try {
    for (const Member* member : members) {
      peers_.send(member->id, message(MessageType::kQueryStatus).put(number));
      if (peers_.is_lost(member->id)) on_lost(member->id);
    }
    env_.scheduler.wait(query->complete, deadline);
  } catch (...) {
    forget(number);
    throw;
  }
  forget(number);

  Status status;
  std::vector<StatusReport> reports;
  for (const Member* member : members) {
    WorkerStatus& worker = status.workers.emplace_back();
    if (auto answer = query->reports.extract(member->id)) {
      worker = std::move(answer.mapped().worker);
      reports.push_back(std::move(answer.mapped()));
    } else if (auto reason = peers_.end_reason(member->id)) {
      worker.state = WorkerStatus::State::kLost;
      worker.reason = std::move(*reason);
    } else {
      worker.state = WorkerStatus::State::kSilent;
      worker.reason = concat("it gave no answer within ", to_milliseconds(timeout), " ms");
    }
    worker.name = member->name;
    worker.rank = member->rank;
  }
  status.calls = merge_calls(reports);
  return status;
}

StatusReport StatusService::report() {
  const Member& self = peers_.self();
  const std::vector<CallState> made = sources_.client.oldest(kMostCallsReported);
  std::vector<CallState> served = sources_.server.oldest(kMostCallsReported);
  for (const auto& pass : sources_.backward.all_passes()) {
    served.push_back(
        {creator_of(pass->id), 0, "backward pass", pass->since, CallState::Stage::kRunning});
  }
  const std::vector<Barriers::Wait> waits = sources_.barriers.waits(kMostCallsReported);
  const TimePoint now = env_.scheduler.now();

  StatusReport report;
  for (const CallState& call : made) {
    report.made.push_back(entry_of(call, self, peers_.member(call.peer), now));
  }
  for (const CallState& call : served) {
    report.served.push_back(entry_of(call, peers_.member(call.peer), self, now));
  }
  for (const auto& [member, absent, since] : waits) {
    const CallState wait{member, 0, "barrier", since, CallState::Stage::kRunning};
    report.served.push_back(entry_of(wait, peers_.member(member), peers_.member(absent), now));
  }
  const References::Counts held = sources_.references.counts();
  report.worker.calls = sources_.client.in_flight();
  report.worker.contexts = sources_.contexts.size();
  report.worker.values = held.values;
  report.worker.references = held.handles;
  report.worker.links = links();
  return report;
}

std::vector<LinkStatus> StatusService::links() {
  std::vector<LinkStatus> links;
  for (const auto& [peer, kind, traffic] : peers_.links()) {
    links.push_back({peer->name, kind, traffic->sent.bytes, traffic->received.bytes,
                     traffic->sent.messages, traffic->received.messages});
  }
  return links;
}

void StatusService::on_report(PeerId from, Reader& in) {
  const auto number = in.get<uint64_t>();
  StatusReport report = StatusReport::read(in);
  const MutexLock lock(mutex_);
  const auto found = queries_.find(number);
  if (found == queries_.end() || found->second->awaited.erase(from) == 0) return;
  Query& query = *found->second;
  query.reports.emplace(from, std::move(report));
  if (query.awaited.empty()) query.complete.set();
}

void StatusService::on_lost(PeerId lost) {
  const MutexLock lock(mutex_);
  for (const auto& [number, query] : queries_) {
    query->awaited.erase(lost);
    if (query->awaited.empty()) query->complete.set();
  }
}

void StatusService::forget(uint64_t number) {
  const MutexLock lock(mutex_);
  queries_.erase(number);
}

}  // namespace gradwire
