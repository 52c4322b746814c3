#include "observe/status/status_report.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

namespace gradwire {
namespace {

using Entry = StatusReport::Entry;

// With every string empty.
constexpr size_t kEntryBytes = 34;
constexpr size_t kLinkBytes = 40;

void write_entries(const std::vector<Entry>& entries, Writer& out) {
  out.put_count(entries.size());
  for (const auto& [caller, number, call] : entries) {
    out.put(caller).put(number).put(call.caller).put(call.callee).put(call.function);
    out.put(call.state).put(int64_t{call.age.count()}).put(call.timed_out);
  }
}

std::vector<Entry> read_entries(Reader& in) {
  std::vector<Entry> entries(in.get_count(kEntryBytes));
  for (auto& [caller, number, call] : entries) {
    caller = in.get<PeerId>();
    number = in.get<uint64_t>();
    call.caller = in.get_text();
    call.callee = in.get_text();
    call.function = in.get_text();
    call.state = in.get_enum(CallStatus::State::kRunning);
    call.age = std::chrono::nanoseconds(in.get<int64_t>());
    call.timed_out = in.get<bool>();
    if (call.age.count() < 0) throw ProtocolError("a call of negative age");
  }
  return entries;
}

}  // namespace

void StatusReport::write(Writer& out) const {
  out.put(worker.calls).put(worker.contexts).put(worker.values).put(worker.references);
  out.put_count(worker.links.size());
  for (const LinkStatus& link : worker.links) {
    out.put(link.peer).put(link.kind).put(link.bytes_sent).put(link.bytes_received);
    out.put(link.messages_sent).put(link.messages_received);
  }
  write_entries(made, out);
  write_entries(served, out);
}

StatusReport StatusReport::read(Reader& in) {
  StatusReport report;
  WorkerStatus& worker = report.worker;
  for (uint64_t* count : {&worker.calls, &worker.contexts, &worker.values, &worker.references}) {
    *count = in.get<uint64_t>();
  }
  worker.links.resize(in.get_count(kLinkBytes));
  for (LinkStatus& link : worker.links) {
    link.peer = in.get_text();
    link.kind = in.get_text();
    for (uint64_t* count :
         {&link.bytes_sent, &link.bytes_received, &link.messages_sent, &link.messages_received}) {
      *count = in.get<uint64_t>();
    }
  }
  report.made = read_entries(in);
  report.served = read_entries(in);
  return report;
}

std::vector<CallStatus> merge_calls(const std::vector<StatusReport>& reports) {
  std::vector<CallStatus> calls;
  std::map<std::pair<PeerId, uint64_t>, size_t> places;
  for (const StatusReport& report : reports) {
    for (const Entry& entry : report.made) {
      places[{entry.caller, entry.number}] = calls.size();
      calls.push_back(entry.call);
    }
  }
  for (const StatusReport& report : reports) {
    for (const Entry& entry : report.served) {
      if (const auto place = places.find({entry.caller, entry.number}); place != places.end()) {
        calls[place->second].state = entry.call.state;
      } else {
        calls.push_back(entry.call);
      }
    }
  }
  std::ranges::stable_sort(calls, std::greater<>(), &CallStatus::age);
  return calls;
}

}  // namespace gradwire
