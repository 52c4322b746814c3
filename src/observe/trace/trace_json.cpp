#include "observe/trace/trace_json.h"

#include <algorithm>

#include "base/limits.h"
#include "base/printable.h"

namespace gradwire {
namespace {

void put_key(std::string& json, std::string_view key) {
  json.append(",\"").append(key).append("\":");
}

void put_text(std::string& json, std::string_view key, std::string_view text) {
  put_key(json, key);
  json += '"';
  for (const char c : printable(text)) {
    if (c == '"' || c == '\\') json += '\\';
    json += c;
  }
  json += '"';
}

void put_number(std::string& json, std::string_view key, uint64_t number) {
  put_key(json, key);
  json += std::to_string(number);
}

/// In microseconds, with three decimals.
void put_time(std::string& json, std::string_view key, std::chrono::nanoseconds time) {
  const auto nanoseconds = static_cast<uint64_t>(std::max<int64_t>(time.count(), 0));
  put_number(json, key, nanoseconds / 1000);
  json.append(".").append(std::to_string(1000 + nanoseconds % 1000), 1);
}

}  // namespace

Details& Details::add(std::string_view key, std::string_view text) {
  put_text(json_, key, text);
  return *this;
}

Details& Details::add(std::string_view key, uint64_t number) {
  put_number(json_, key, number);
  return *this;
}

void TraceJson::begin_process(std::string_view name, int place) {
  process_ = next_task_++;
  open("M", "process_name", process_);
  close(Details().add("name", name));
  open("M", "process_sort_index", process_);
  close(Details().add("sort_index", static_cast<uint64_t>(place)));
}

uint64_t TraceJson::add_thread(std::string_view name) {
  open("M", "thread_name", next_task_);
  close(Details().add("name", name));
  return next_task_++;
}

void TraceJson::on_thread(uint64_t thread, const Slice& slice) {
  open("X", slice.name, thread);
  put_text(text_, "cat", slice.category);
  put_time(text_, "ts", slice.begin);
  put_time(text_, "dur", slice.end - slice.begin);
  if (slice.arrow_out != 0 || slice.arrow_in != 0) {
    put_number(text_, "bind_id", std::max(slice.arrow_out, slice.arrow_in));
    text_ += slice.arrow_out != 0 ? R"(,"flow_out":true)" : R"(,"flow_in":true)";
  }
  close(slice.details);
}

void TraceJson::beside_threads(const Slice& slice) {
  const std::string id = R"(,"id2":{"local":"0x)" + std::to_string(next_slice_++) + "\"}";
  for (const bool begins : {true, false}) {
    open(begins ? "b" : "e", slice.name, process_);
    put_text(text_, "cat", slice.category);
    put_time(text_, "ts", begins ? slice.begin : std::max(slice.begin, slice.end));
    text_ += id;
    close(begins ? slice.details : Details());
  }
}

void TraceJson::instant(std::string_view name, Duration time) {
  open("i", name, process_);
  put_text(text_, "cat", "worker");
  put_text(text_, "s", "p");
  put_time(text_, "ts", time);
  close({});
}

void TraceJson::finish() {
  output_(text_ + "\n]}\n");
}

void TraceJson::open(std::string_view phase, std::string_view name, uint64_t thread) {
  text_.append(is_first_ ? "" : ",").append("\n{\"ph\":\"").append(phase).append("\"");
  is_first_ = false;
  put_text(text_, "name", name);
  put_number(text_, "pid", process_);
  put_number(text_, "tid", thread);
}

void TraceJson::close(const Details& details) {
  if (!details.json().empty()) text_.append(R"(,"args":{)").append(details.json(), 1).append("}");
  text_ += '}';
  if (text_.size() < limits::kMiB) return;
  output_(text_);
  text_.clear();
}

}  // namespace gradwire
