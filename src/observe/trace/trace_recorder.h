#pragma once

#include <map>
#include <string>
#include <utility>

#include "base/limits.h"
#include "base/mutex.h"
#include "cluster/peers.h"
#include "observe/trace/trace_messages.h"

namespace gradwire {

/// The server of the trace protocol. It buffers this worker's trace points until a collector polls,
/// and listens to the timeline only while a trace runs. Thread-safe.
class TraceRecorder final : private Timeline::Listener {
 public:
  /// Of one worker's events in one trace. A call takes about 200 bytes at either end.
  static constexpr size_t kMostBytes = 32 * limits::kMiB;

  TraceRecorder(const Environment& env, Peers& peers);

  /// Sends each trace its last events, since this worker is about to stop.
  void flush();

 private:
  /// The worker that writes it, and its number there.
  using TraceId = std::pair<PeerId, uint64_t>;
  struct Buffer {
    size_t room = 0;
    uint64_t dropped = 0;
    std::string events = {};
  };

  bool begin(const TracePoint& point) noexcept override;
  void end(const TracePoint& point) noexcept override;
  void record(bool begins, const TracePoint& point) noexcept;

  void on_poll(PeerId from, const TracePoll& poll);
  void send_events(TraceId trace, bool is_last) REQUIRES(send_mutex_);
  void update_listening() REQUIRES(mutex_);

  const Environment& env_;
  Peers& peers_;

  Mutex send_mutex_;  // keeps batches in order; taken before `mutex_`
  Mutex mutex_;
  std::map<TraceId, Buffer> buffers_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
