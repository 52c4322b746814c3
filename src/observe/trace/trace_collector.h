#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/limits.h"
#include "base/mutex.h"
#include "cluster/peers.h"
#include "observe/trace/recording.h"
#include "observe/trace/trace_messages.h"

namespace gradwire {

/// The client of the trace protocol. It polls every worker for events ten times a second, which
/// also compares the clocks, and so has nearly all that a worker did before it died. Thread-safe.
class TraceCollector {
 public:
  TraceCollector(const Environment& env, Peers& peers);

  /// Waits, at most for `timeout`, until all workers record. `take` must follow unless it throws.
  uint64_t begin(Duration timeout);
  /// Stops the recording, and waits as long again for the last events.
  void end(uint64_t number);
  Recording take(uint64_t number);

  /// For a worker that is about to stop.
  void end_all();
  void add_newcomer(PeerId member);

  const Environment& env() const { return env_; }

 private:
  /// Of all workers' events in one trace.
  static constexpr size_t kMostBytes = limits::kGiB;

  struct Progress {
    size_t room = 0;
    /// When the poll left that has no answer yet.
    std::optional<TimePoint> asked = std::nullopt;
    int answers = 0;
    bool ended = false;
  };
  struct Collection {
    Event begun;
    Event ended;
    Duration timeout = {};
    // These are guarded by TraceCollector::mutex_.
    Recording recording;
    std::map<PeerId, Progress> progress;
    size_t room = kMostBytes;
    size_t warming_up = 0;
    size_t still_recording = 0;
    bool ending = false;
  };

  void add(uint64_t number, const std::vector<const Member*>& members);
  std::shared_ptr<Collection> ask_to_end(uint64_t number);
  void poll_all(uint64_t number);
  void poll(PeerId worker, TracePoll poll);
  void on_batch(PeerId from, Reader& in);
  void on_lost(PeerId lost);
  void note_ended(Collection& trace, Progress& progress) REQUIRES(mutex_);
  std::vector<uint64_t> numbers();

  const Environment& env_;
  Peers& peers_;

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Collection>> traces_ GUARDED_BY(mutex_);
  uint64_t next_number_ GUARDED_BY(mutex_) = 1;
};

}  // namespace gradwire
