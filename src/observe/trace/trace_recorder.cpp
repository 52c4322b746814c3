#include "observe/trace/trace_recorder.h"

#include <unistd.h>

#include <algorithm>
#include <new>
#include <vector>

namespace gradwire {
namespace {

constexpr size_t kLongestText = 512;

}  // namespace

TraceRecorder::TraceRecorder(const Environment& env, Peers& peers) : env_(env), peers_(peers) {
  peers.handle(MessageType::kPollTrace,
               [this](PeerId from, Reader& in, Frame&) { on_poll(from, TracePoll::read(in)); });
  peers.on_lost([this](PeerId lost) {
    const MutexLock lock(mutex_);
    std::erase_if(buffers_, [&](const auto& entry) { return entry.first.first == lost; });
    update_listening();
  });
}

bool TraceRecorder::begin(const TracePoint& point) noexcept {
  TracePoint kept = point;
  if (TraceEvent{.point = point}.is_frame()) {
    kept.text = MessageName::prefix_of(point.text);
    if (kept.text.empty()) return false;
  }
  record(true, kept);
  return true;
}

void TraceRecorder::end(const TracePoint& point) noexcept {
  record(false, point);
}

void TraceRecorder::record(bool begins, const TracePoint& point) noexcept {
  if (env_.process.inherited()) return;
  static thread_local const auto thread = static_cast<uint32_t>(gettid());
  TraceEvent event{begins, thread, env_.scheduler.now(), point};
  event.point.text = point.text.substr(0, kLongestText);

  const MutexLock lock(mutex_);
  for (auto& [trace, buffer] : buffers_) {
    // After a gap, an end could be taken for that of another beginning. So none may follow one.
    if (buffer.dropped > 0) {
      ++buffer.dropped;
      continue;
    }
    try {
      Writer out;
      event.write(out);
      if (out.view().size() <= buffer.room) {
        buffer.events += out.view();
        buffer.room -= out.view().size();
        continue;
      }
    } catch (const std::bad_alloc&) {  // ignored: it counts as having no room
    }
    buffer.dropped = 1;
  }
}

void TraceRecorder::on_poll(PeerId from, const TracePoll& poll) {
  const TraceId trace{from, poll.trace};
  const MutexLock sending(send_mutex_);
  if (poll.step == TracePoll::Step::kBegin) {
    const MutexLock lock(mutex_);
    buffers_.try_emplace(trace, Buffer{std::min<size_t>(poll.budget, kMostBytes)});
    update_listening();
  }
  send_events(trace, poll.step == TracePoll::Step::kEnd);
}

void TraceRecorder::flush() {
  const MutexLock sending(send_mutex_);
  std::vector<TraceId> traces;
  {
    const MutexLock lock(mutex_);
    for (const auto& [trace, buffer] : buffers_) traces.push_back(trace);
  }
  for (const TraceId& trace : traces) send_events(trace, true);
}

void TraceRecorder::send_events(TraceId trace, bool is_last) {
  MutexLock lock(mutex_);
  const auto found = buffers_.find(trace);
  if (found == buffers_.end()) return;
  const std::string events = std::exchange(found->second.events, {});
  const TraceBatch batch{trace.second, is_last, env_.scheduler.now(), found->second.dropped,
                         events};
  if (is_last) {
    buffers_.erase(found);
    update_listening();
  }
  lock.unlock();
  peers_.send(trace.first, batch.encode());
}

void TraceRecorder::update_listening() {
  env_.timeline.set_listener(buffers_.empty() ? nullptr : this);
}

}  // namespace gradwire
