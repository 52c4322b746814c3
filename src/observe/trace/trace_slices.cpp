#include "observe/trace/trace_slices.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "base/limits.h"
#include "base/text.h"
#include "observe/trace/message_flows.h"

namespace gradwire {
namespace {

using MessageFlow = MessageFlows::MessageFlow;
using Slice = TraceJson::Slice;

/// A smaller message is on its way for too short a time to be worth a slice beside its arrow.
constexpr uint64_t kSmallestTransfer = 32 * limits::kKiB;

std::string join(std::string_view verb, std::string_view object) {
  return std::string(verb).append(" ").append(object);
}

/// The slices of one worker.
class WorkerSlices {
 public:
  WorkerSlices(const Recording& recording, const MessageFlows& flows, PeerId self, TraceJson& json)
      : recording_(recording), flows_(flows), self_(self), json_(json) {}

  void write() {
    const Track& track = recording_.tracks.at(self_);
    json_.begin_process(track.name, track.rank);
    Duration last = {};
    flows_.for_each_event(self_, [&](const TraceEvent& event, Duration time) {
      last = std::max(last, time);
      event.nests() ? on_thread_event(event, time) : on_free_event(event, time);
    });
    if (track.dropped == 0) last = std::max(last, flows_.since_start(self_, track.last_batch_time));
    cut_at(last);

    if (const Duration error = flows_.clock_error(self_); error > Duration::zero()) {
      const auto microseconds = std::chrono::ceil<std::chrono::microseconds>(error).count();
      json_.instant(concat("clock matched to within ", microseconds, " µs"), {});
    }
    if (track.dropped > 0) json_.instant(concat("full: ", track.dropped, " events dropped"), last);
    if (!track.cut_off.empty()) json_.instant(track.cut_off, last);
  }

 private:
  struct Open {
    TracePoint point;
    Duration begin;
  };
  struct Thread {
    uint64_t number = 0;
    std::vector<Open> open = {};
  };

  void on_thread_event(const TraceEvent& event, Duration time) {
    Thread& thread = threads_[event.thread];
    if (event.begins) {
      if (thread.number == 0) thread.number = json_.add_thread(concat("thread ", event.thread));
      thread.open.push_back({event.point, time});
    } else if (!thread.open.empty()) {
      close_innermost(thread, time, true);
    }
  }

  void on_free_event(const TraceEvent& event, Duration time) {
    const std::pair key{event.point.kind, event.point.id};
    if (event.begins) {
      free_[key] = {event.point, time};
    } else if (const auto open = free_.extract(key)) {
      Slice slice = free_slice(open.mapped(), time);
      if (!event.point.text.empty()) slice.details.add("error", event.point.text);
      json_.beside_threads(slice);
    }
  }

  void cut_at(Duration end) {
    for (auto& [id, thread] : threads_) {
      while (!thread.open.empty()) close_innermost(thread, end, false);
    }
    for (const auto& [key, open] : free_) {
      Slice slice = free_slice(open, end);
      slice.details.add("unfinished", 1);
      json_.beside_threads(slice);
    }
  }

  void close_innermost(Thread& thread, Duration end, bool finished) {
    const Open open = thread.open.back();
    thread.open.pop_back();
    const TracePoint& point = open.point;
    Slice slice{.begin = open.begin, .end = end};
    switch (point.kind) {
      case TracePoint::Kind::kSend:
      case TracePoint::Kind::kReceive:
        describe_frame(point, slice);
        finished = true;  // a reply can end the trace before its sender has noted its own end
        break;
      case TracePoint::Kind::kRun:
        finished = describe_run(point, slice) || finished;
        break;
      case TracePoint::Kind::kWait:
        slice.category = "wait";
        slice.name = join("wait for", point.id != 0 ? point.text : "other workers");
        if (point.id != 0) slice.details.add("callee", name_of(point.peer));
        break;
      case TracePoint::Kind::kBackward:
        slice.category = "backward";
        slice.name = "backward";
        slice.details.add("root", name_of(point.peer));
        slice.arrow_in =
            flows_.find(point.peer, self_, {MessageType::kStartPass, point.id}).arrow();
        break;
      case TracePoint::Kind::kModule:
        slice.category = point.id != 0 ? "pipeline" : "module";
        slice.name = point.text.empty() ? "operators" : point.text;
        if (point.id != 0) slice.name = join(point.text, std::to_string(point.id - 1));
        slice.details.add("driver", name_of(point.peer));
        break;
      default:
        slice.category = "optimizer";
        slice.name = point.text.empty() ? "optimizer" : join("optimizer", point.text);
    }
    if (!finished) slice.details.add("unfinished", 1);
    json_.on_thread(thread.number, slice);
  }

  void describe_frame(const TracePoint& point, Slice& slice) {
    const bool sends = point.kind == TracePoint::Kind::kSend;
    const PeerId from = sends ? self_ : point.peer;
    const PeerId to = sends ? point.peer : self_;
    const MessageName name = MessageName::from_prefix(point.text);
    const MessageFlow& flow = flows_.find(from, to, name);
    const std::string subject = subject_of(from, to, name);
    slice.category = "message";
    slice.name = join(sends ? "send" : "receive", subject);
    slice.details.add(sends ? "to" : "from", name_of(point.peer)).add("bytes", point.bytes);
    if (sends) {
      slice.arrow_out = flow.arrow();
      return;
    }
    if (name.kind != MessageType::kRequest && name.kind != MessageType::kStartPass) {
      slice.arrow_in = flow.arrow();
    }
    if (flow.sent && point.bytes >= kSmallestTransfer) {
      json_.beside_threads({"transfer", join("transfer from", name_of(from)),
                            std::min(*flow.sent, slice.begin), slice.begin,
                            Details().add("of", subject).add("bytes", point.bytes)});
    }
    if (name.kind == MessageType::kRequest) write_queueing(from, flow, slice.begin);
  }

  void write_queueing(PeerId caller, const MessageFlow& request, Duration arrival) {
    const Track& track = recording_.tracks.at(self_);
    if (!request.handled && track.dropped > 0) return;  // its start may be among those
    Slice slice{"queue", "queued", arrival,
                request.handled.value_or(flows_.since_start(self_, track.last_batch_time))};
    slice.details.add("function", request.function).add("caller", name_of(caller));
    if (!request.handled) slice.details.add("unfinished", 1);
    json_.beside_threads(slice);
  }

  /// Tells whether it was answered.
  bool describe_run(const TracePoint& point, Slice& slice) {
    slice.category = "function";
    slice.name = point.text;
    slice.details.add("caller", name_of(point.peer));
    slice.arrow_in = flows_.find(point.peer, self_, {MessageType::kRequest, point.id}).arrow();
    std::optional<Duration> answered =
        flows_.find(self_, point.peer, {MessageType::kReply, point.id}).sent;
    if (!answered)
      answered = flows_.find(self_, point.peer, {MessageType::kFailure, point.id}).sent;
    if (answered && *answered > slice.end) {
      json_.beside_threads(
          {"deferred", join("deferred", point.text), slice.end, *answered, slice.details});
    }
    return answered.has_value();
  }

  Slice free_slice(const Open& open, Duration end) const {
    const TracePoint& point = open.point;
    if (point.kind == TracePoint::Kind::kEngineDrivenBackward) {
      return {"backward", "backward", open.begin, end, Details().add("root", name_of(self_))};
    }
    Details details;
    details.add("callee", name_of(point.peer));
    if (point.kind == TracePoint::Kind::kCall) {
      return {"call", join("call", point.text), open.begin, end, std::move(details)};
    }
    details.add("function", function_of(self_, point.peer, point.id));
    return {"queue", "held back", open.begin, end, std::move(details)};
  }

  std::string subject_of(PeerId from, PeerId to, MessageName name) const {
    switch (name.kind) {
      case MessageType::kRequest:
        return std::string(function_of(from, to, name.id));
      case MessageType::kReply:
        return join("result of", function_of(to, from, name.id));
      case MessageType::kFailure:
        return join("error of", function_of(to, from, name.id));
      case MessageType::kStartPass:
        return "start of backward";
      default:
        return "gradient";
    }
  }

  std::string_view function_of(PeerId caller, PeerId callee, uint64_t call) const {
    const std::string_view name =
        flows_.find(caller, callee, {MessageType::kRequest, call}).function;
    return name.empty() ? "an earlier call" : name;
  }

  std::string_view name_of(PeerId worker) const {
    const auto found = recording_.tracks.find(worker);
    return found != recording_.tracks.end() ? std::string_view(found->second.name) : "(not traced)";
  }

  const Recording& recording_;
  const MessageFlows& flows_;
  const PeerId self_;
  TraceJson& json_;
  std::map<uint32_t, Thread> threads_;
  std::map<std::pair<TracePoint::Kind, uint64_t>, Open> free_;
};

}  // namespace

void write_trace(const Recording& recording, TraceJson& json) {
  const MessageFlows flows(recording);
  for (const auto& [worker, track] : recording.tracks) {
    WorkerSlices(recording, flows, worker, json).write();
  }
  json.finish();
}

}  // namespace gradwire
