#include "observe/trace/trace_messages.h"

namespace gradwire {
namespace {

void put_time(TimePoint time, Writer& out) {
  out.put(int64_t{std::chrono::nanoseconds(time.time_since_epoch()).count()});
}

TimePoint get_time(Reader& in) {
  constexpr int64_t kLatest = int64_t{1} << 61;  // so that sums and differences cannot overflow
  const auto nanoseconds = in.get<int64_t>();
  if (nanoseconds < 0 || nanoseconds > kLatest) throw ProtocolError("an impossible time");
  return TimePoint(std::chrono::nanoseconds(nanoseconds));
}

}  // namespace

std::string_view MessageName::prefix_of(std::string_view head) {
  if (head.empty()) return {};
  size_t size = sizeof(MessageType) + sizeof(uint64_t);
  switch (static_cast<MessageType>(head[0])) {
    case MessageType::kGradient:
      size += sizeof(uint64_t);
      break;
    case MessageType::kRequest:
    case MessageType::kReply:
    case MessageType::kFailure:
    case MessageType::kStartPass:
      break;
    default:
      return {};
  }
  return head.size() < size ? std::string_view() : head.substr(0, size);
}

MessageName MessageName::from_prefix(std::string_view prefix) {
  Reader in(prefix);
  return {in.get_enum(kLastMessageType), in.get<uint64_t>(), in.at_end() ? 0 : in.get<uint64_t>()};
}

void TraceEvent::write(Writer& out) const {
  put_time(time, out.put(point.kind).put(begins).put(thread));
  if (!begins && nests()) return;
  out.put(point.peer).put(is_frame() ? point.bytes : point.id).put(point.text);
}

TraceEvent TraceEvent::read(Reader& in) {
  TraceEvent event;
  TracePoint& point = event.point;
  point.kind = in.get_enum(TracePoint::Kind::kEngineDrivenBackward);
  event.begins = in.get<bool>();
  event.thread = in.get<uint32_t>();
  event.time = get_time(in);
  if (!event.begins && event.nests()) return event;
  point.peer = in.get<PeerId>();
  (event.is_frame() ? point.bytes : point.id) = in.get<uint64_t>();
  point.text = in.get_text();
  if (event.is_frame() &&
      (point.text.empty() || MessageName::prefix_of(point.text) != point.text)) {
    throw ProtocolError("a trace names no frame");
  }
  return event;
}

Writer TracePoll::encode() const {
  Writer out = message(MessageType::kPollTrace);
  out.put(trace).put(step).put(budget);
  return out;
}

TracePoll TracePoll::read(Reader& in) {
  return {in.get<uint64_t>(), in.get_enum(Step::kEnd), in.get<uint64_t>()};
}

Writer TraceBatch::encode() const {
  Writer out = message(MessageType::kTraceEvents);
  put_time(now, out.put(trace).put(is_last));
  out.put(dropped).put(events);
  return out;
}

TraceBatch TraceBatch::read(Reader& in) {
  const TraceBatch batch{in.get<uint64_t>(), in.get<bool>(), get_time(in), in.get<uint64_t>(),
                         in.get_text()};
  for (Reader events(batch.events); !events.at_end();) TraceEvent::read(events);
  return batch;
}

}  // namespace gradwire
