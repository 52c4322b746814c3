#include "observe/trace/tracing.h"

#include <utility>

#include "base/printable.h"
#include "base/text.h"
#include "observe/trace/trace_slices.h"

namespace gradwire {
namespace {

std::shared_ptr<TraceCollector> keep_alive(TraceCollector& collector) {
  collector.env().refuse_if_inherited();
  return collector.env().share(&collector);
}

}  // namespace

Tracing::Tracing(TraceCollector& collector, std::string path, Duration timeout)
    : collector_(keep_alive(collector)),
      file_(std::move(path)),
      number_(collector.begin(timeout)) {}

Tracing::~Tracing() {
  if (!finished_ && !env().process.inherited()) collector_->take(number_);
}

void Tracing::finish() {
  if (std::exchange(finished_, true) || env().process.inherited()) return;
  try {
    collector_->end(number_);
  } catch (...) {
    write();
    throw;
  }
  write();
}

void Tracing::write() {
  const Recording recording = collector_->take(number_);
  file_.replace();
  TraceJson json([this](std::string_view text) { file_.write(text); });
  write_trace(recording, json);
  file_.close();

  for (const auto& [worker, track] : recording.tracks) {
    const std::string lack =
        concat("The trace in '", printable(file_.path()), "' ends early for worker '", track.name);
    if (track.dropped > 0) {
      env().embedder.warn(concat(lack, "': its share of memory was full, and ", track.dropped,
                                 " events were dropped. Trace a shorter block"));
    } else if (!track.cut_off.empty()) {
      env().embedder.warn(concat(lack, "', which was ", track.cut_off));
    }
  }
}

}  // namespace gradwire
