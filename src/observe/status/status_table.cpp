#include "observe/status/status_table.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <ostream>

#include "base/printable.h"
#include "base/text.h"

namespace gradwire {
namespace {

/// Of calls and of links, which can be far more than a screen holds.
constexpr size_t kMostRows = 40;

using Row = std::vector<std::string>;

size_t width_of(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xc0) != 0x80; });
}

/// The first row is the heading. The last cell of a row may be of any width.
std::string lay_out(std::vector<Row> rows) {
  std::vector<size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      if (i + 1 < row.size()) widths[i] = std::max(widths[i], width_of(row[i]));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    if (!text.empty()) text += '\n';
    for (size_t i = 0; i < row.size(); ++i) {
      text += row[i];
      if (i + 1 < row.size()) text.append(widths[i] + 2 - width_of(row[i]), ' ');
    }
  }
  return text;
}

std::string and_more(size_t count) {
  return count > kMostRows ? concat("\nand ", count - kMostRows, " more") : "";
}

std::string decimal(double number, std::string_view unit) {
  return concat(std::fixed, std::setprecision(1), number, " ", unit);
}

std::string size_text(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto number = static_cast<double>(bytes);
  size_t unit = 0;
  for (; number >= 1024 && unit + 1 < kUnits.size(); ++unit) number /= 1024;
  return unit == 0 ? concat(bytes, " B") : decimal(number, kUnits[unit]);
}

std::string age_text(std::chrono::duration<double> age) {
  return age.count() < 1 ? decimal(age.count() * 1000, "ms") : decimal(age.count(), "s");
}

std::string workers_table(const Status& status) {
  std::vector<Row> rows = {
      {"worker", "rank", "state", "calls", "contexts", "values", "references", "sent", "received"}};
  for (const WorkerStatus& worker : status.workers) {
    Row& row =
        rows.emplace_back(Row{worker.name, concat(worker.rank), concat(word_for(worker.state))});
    if (worker.state != WorkerStatus::State::kAlive) {
      row.push_back(worker.reason);
      continue;
    }
    uint64_t sent = 0;
    uint64_t received = 0;
    for (const LinkStatus& link : worker.links) {
      sent += link.bytes_sent;
      received += link.bytes_received;
    }
    row.insert(row.end(), {concat(worker.calls), concat(worker.contexts), concat(worker.values),
                           concat(worker.references), size_text(sent), size_text(received)});
  }
  return lay_out(std::move(rows));
}

std::string calls_table(const Status& status) {
  if (status.calls.empty()) return "No calls are in flight.";
  std::vector<Row> rows = {{"caller", "waits on", "for", "state", "function"}};
  for (const CallStatus& call : status.calls) {
    if (rows.size() > kMostRows) break;
    rows.push_back({call.caller, call.callee, age_text(call.age),
                    concat(word_for(call.state), call.timed_out ? ", timed out" : ""),
                    call.function});
  }
  return lay_out(std::move(rows)) + and_more(status.calls.size());
}

std::string links_table(const Status& status) {
  std::vector<Row> rows = {{"worker", "peer", "link", "sent", "received"}};
  size_t count = 0;
  for (const WorkerStatus& worker : status.workers) {
    for (const LinkStatus& link : worker.links) {
      if (++count > kMostRows) continue;
      rows.push_back({worker.name, link.peer, link.kind, size_text(link.bytes_sent),
                      size_text(link.bytes_received)});
    }
  }
  return count == 0 ? "There are no links." : lay_out(std::move(rows)) + and_more(count);
}

}  // namespace

std::string_view word_for(CallStatus::State state) {
  constexpr std::array kWords = {"held back", "sent", "queued", "running"};
  return kWords.at(static_cast<size_t>(state));
}

std::string_view word_for(WorkerStatus::State state) {
  constexpr std::array kWords = {"alive", "silent", "lost"};
  return kWords.at(static_cast<size_t>(state));
}

std::ostream& operator<<(std::ostream& out, const Status& status) {
  return out << workers_table(status) << "\n\n"
             << calls_table(status) << "\n\n"
             << links_table(status);
}

}  // namespace gradwire
