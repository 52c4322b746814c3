#include "observe/trace/trace_collector.h"

#include <algorithm>

#include "observe/members_by_rank.h"
#include "observe/trace/trace_recorder.h"

namespace gradwire {
namespace {

using Step = TracePoll::Step;

constexpr Duration kPollInterval = std::chrono::milliseconds(100);
/// Round trips in a row before a trace begins, so that even a short one knows the clocks well.
constexpr int kWarmUpPolls = 8;

}  // namespace

TraceCollector::TraceCollector(const Environment& env, Peers& peers) : env_(env), peers_(peers) {
  peers.handle(MessageType::kTraceEvents,
               [this](PeerId from, Reader& in, Frame&) { on_batch(from, in); });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

uint64_t TraceCollector::begin(Duration timeout) {
  const auto trace = std::make_shared<Collection>();
  trace->timeout = timeout;
  const TimePoint start = trace->recording.start = env_.scheduler.now();
  MutexLock lock(mutex_);
  const uint64_t number = next_number_++;
  traces_.emplace(number, trace);
  lock.unlock();
  try {
    add(number, members_by_rank(peers_));
    env_.scheduler.at(start + kPollInterval, [this, number] { poll_all(number); });
    env_.scheduler.wait(trace->begun, deadline_after(start, timeout));
  } catch (...) {
    take(number);
    throw;
  }
  return number;
}

void TraceCollector::add_newcomer(PeerId member) {
  for (const uint64_t number : numbers()) add(number, {&peers_.member(member)});
}

void TraceCollector::add(uint64_t number, const std::vector<const Member*>& members) {
  std::vector<PeerId> added;
  MutexLock lock(mutex_);
  const auto found = traces_.find(number);
  if (found == traces_.end() || found->second->ending) return;
  Collection& trace = *found->second;
  // Half of the room is left for those who join later.
  const size_t budget = std::min(TraceRecorder::kMostBytes,
                                 trace.room / 2 / (trace.progress.size() + members.size()));
  for (const Member* member : members) {
    if (!trace.progress.try_emplace(member->id, Progress{budget}).second) continue;
    trace.recording.tracks.emplace(member->id, Track{member->name, member->rank});
    trace.room -= budget;
    ++trace.warming_up;
    ++trace.still_recording;
    added.push_back(member->id);
  }
  lock.unlock();
  for (const PeerId worker : added) {
    poll(worker, {number, Step::kBegin, budget});
    if (peers_.is_lost(worker)) on_lost(worker);
  }
}

/// Does nothing while an earlier poll of that worker has no answer.
void TraceCollector::poll(PeerId worker, TracePoll poll) {
  {
    const MutexLock lock(mutex_);
    const auto found = traces_.find(poll.trace);
    if (found == traces_.end()) return;
    Progress& progress = found->second->progress.at(worker);
    const bool too_early = progress.answers == 0 && poll.step != Step::kBegin;
    if (progress.asked || progress.ended || too_early) return;
    progress.asked = env_.scheduler.now();
  }
  peers_.send(worker, poll.encode());
}

void TraceCollector::poll_all(uint64_t number) {
  std::vector<PeerId> workers;
  {
    const MutexLock lock(mutex_);
    const auto found = traces_.find(number);
    if (found == traces_.end() || found->second->ending) return;
    for (const auto& [worker, progress] : found->second->progress) workers.push_back(worker);
  }
  for (const PeerId worker : workers) {
    if (worker != peers_.self().id) poll(worker, {number});
  }
  env_.scheduler.at(env_.scheduler.now() + kPollInterval, [this, number] { poll_all(number); });
}

void TraceCollector::on_batch(PeerId from, Reader& in) {
  const TimePoint now = env_.scheduler.now();
  const TraceBatch batch = TraceBatch::read(in);
  // This worker's own batch comes from within its recorder, which must not be polled from here.
  const bool is_own = from == peers_.self().id;
  bool unwanted = true;
  bool warming_up = false;
  MutexLock lock(mutex_);
  if (const auto found = traces_.find(batch.trace); found != traces_.end()) {
    Collection& trace = *found->second;
    const auto entry = trace.progress.find(from);
    if (entry == trace.progress.end()) throw ProtocolError("events that nobody asked for");
    Progress& progress = entry->second;
    if (progress.ended) return;
    if (batch.events.size() > progress.room) throw ProtocolError("more events than were asked for");
    progress.room -= batch.events.size();

    Track& track = trace.recording.tracks.at(from);
    if (!batch.events.empty()) track.batches.emplace_back(batch.events);
    track.last_batch_time = batch.now;
    track.dropped = batch.dropped;
    if (batch.is_last) {
      note_ended(trace, progress);
      return;
    }
    const std::optional<TimePoint> asked = std::exchange(progress.asked, std::nullopt);
    if (asked && !is_own) track.clock.add(*asked, batch.now, now);
    if (progress.answers < kWarmUpPolls) {
      progress.answers = is_own ? kWarmUpPolls : progress.answers + 1;
      warming_up = progress.answers < kWarmUpPolls;
      if (!warming_up && --trace.warming_up == 0) trace.begun.set();
    }
    unwanted = trace.ending;
  }
  lock.unlock();
  if (is_own || batch.is_last) return;
  if (unwanted) {
    // The end may have overtaken the beginning, on a worker that joined just then.
    peers_.send(from, TracePoll{batch.trace, Step::kEnd}.encode());
  } else if (warming_up) {
    poll(from, {batch.trace});
  }
}

void TraceCollector::note_ended(Collection& trace, Progress& progress) {
  progress.ended = true;
  if (progress.answers < kWarmUpPolls && --trace.warming_up == 0) trace.begun.set();
  if (--trace.still_recording == 0) trace.ended.set();
}

void TraceCollector::on_lost(PeerId lost) {
  const std::string reason = peers_.end_reason(lost).value_or("it has left the job");
  const MutexLock lock(mutex_);
  for (const auto& [number, trace] : traces_) {
    const auto entry = trace->progress.find(lost);
    if (entry == trace->progress.end() || entry->second.ended) continue;
    trace->recording.tracks.at(lost).cut_off = "lost: " + reason;
    note_ended(*trace, entry->second);
  }
}

/// Null if the trace has been taken.
std::shared_ptr<TraceCollector::Collection> TraceCollector::ask_to_end(uint64_t number) {
  std::vector<PeerId> workers;
  MutexLock lock(mutex_);
  const auto found = traces_.find(number);
  if (found == traces_.end()) return nullptr;
  std::shared_ptr<Collection> trace = found->second;
  if (std::exchange(trace->ending, true)) return trace;
  for (const auto& [worker, progress] : trace->progress) {
    if (!progress.ended) workers.push_back(worker);
  }
  lock.unlock();
  for (const PeerId worker : workers) peers_.send(worker, TracePoll{number, Step::kEnd}.encode());
  return trace;
}

void TraceCollector::end(uint64_t number) {
  if (const std::shared_ptr<Collection> trace = ask_to_end(number)) {
    env_.scheduler.wait(trace->ended, deadline_after(env_.scheduler.now(), trace->timeout));
  }
}

void TraceCollector::end_all() {
  for (const uint64_t number : numbers()) end(number);
}

Recording TraceCollector::take(uint64_t number) {
  const std::shared_ptr<Collection> trace = ask_to_end(number);
  const MutexLock lock(mutex_);
  traces_.erase(number);
  for (const auto& [worker, progress] : trace->progress) {
    if (progress.ended) continue;
    trace->recording.tracks.at(worker).cut_off = "silent: it gave no answer in time";
  }
  return std::move(trace->recording);
}

std::vector<uint64_t> TraceCollector::numbers() {
  std::vector<uint64_t> numbers;
  const MutexLock lock(mutex_);
  numbers.reserve(traces_.size());
  for (const auto& [number, trace] : traces_) numbers.push_back(number);
  return numbers;
}

}  // namespace gradwire
