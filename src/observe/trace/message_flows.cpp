#include "observe/trace/message_flows.h"

#include <algorithm>
#include <vector>

namespace gradwire {

MessageFlows::MessageFlows(const Recording& recording) : recording_(recording) {
  choose_clocks();
  for (const auto& entry : recording.tracks) {
    for_each_event(entry.first, [&](const TraceEvent& event, Duration time) {
      if (event.begins) note(entry.first, event.point, time);
    });
  }
}

/// Workers whose clocks cannot be told apart get the best of their maps.
void MessageFlows::choose_clocks() {
  std::vector<std::pair<PeerId, const ClockMap*>> measured;
  measured.reserve(recording_.tracks.size());
  for (const auto& [worker, track] : recording_.tracks) measured.emplace_back(worker, &track.clock);
  std::ranges::stable_sort(measured, {},
                           [](const auto& each) { return each.second->uncertainty(); });
  std::vector<const ClockMap*> distinct = {&own_clock_};
  for (const auto& each : measured) {
    const auto same = std::ranges::find_if(
        distinct, [&](const ClockMap* known) { return each.second->agrees_with(*known); });
    clocks_[each.first] = same != distinct.end() ? *same : distinct.emplace_back(each.second);
  }
}

void MessageFlows::note(PeerId worker, const TracePoint& point, Duration time) {
  switch (point.kind) {
    case TracePoint::Kind::kSend:
      at(worker, point.peer, MessageName::from_prefix(point.text)).sent = time;
      break;
    case TracePoint::Kind::kReceive: {
      const MessageName name = MessageName::from_prefix(point.text);
      MessageFlow& flow = at(point.peer, worker, name);
      flow.arrived = time;
      if (name.kind != MessageType::kRequest && name.kind != MessageType::kStartPass)
        flow.handled = time;
      break;
    }
    case TracePoint::Kind::kRun: {
      MessageFlow& flow = at(point.peer, worker, {MessageType::kRequest, point.id});
      flow.handled = time;
      flow.function = point.text;
      break;
    }
    case TracePoint::Kind::kBackward:
      if (point.id != 0) at(point.peer, worker, {MessageType::kStartPass, point.id}).handled = time;
      break;
    case TracePoint::Kind::kCall:
      at(worker, point.peer, {MessageType::kRequest, point.id}).function = point.text;
      break;
    default:
      break;
  }
}

MessageFlows::MessageFlow& MessageFlows::at(PeerId from, PeerId to, MessageName name) {
  return flows_.try_emplace({from, to, name}, MessageFlow{flows_.size() + 1}).first->second;
}

const MessageFlows::MessageFlow& MessageFlows::find(PeerId from, PeerId to,
                                                    MessageName name) const {
  const auto found = flows_.find({from, to, name});
  return found == flows_.end() ? unknown_ : found->second;
}

Duration MessageFlows::since_start(PeerId worker, TimePoint time) const {
  return std::max(clocks_.at(worker)->to_local(time) - recording_.start, Duration::zero());
}

void MessageFlows::for_each_event(
    PeerId worker, const std::function<void(const TraceEvent&, Duration)>& visit) const {
  for (const std::string& batch : recording_.tracks.at(worker).batches) {
    for (Reader in(batch); !in.at_end();) {
      const TraceEvent event = TraceEvent::read(in);
      visit(event, since_start(worker, event.time));
    }
  }
}

size_t MessageFlows::Hash::operator()(const Key& key) const {
  constexpr size_t kPrime = 1'000'003;
  size_t hash = static_cast<size_t>(key.name.kind);
  for (const uint64_t part : {uint64_t{key.from}, uint64_t{key.to}, key.name.part, key.name.id}) {
    hash = hash * kPrime + part;
  }
  return hash;
}

}  // namespace gradwire
