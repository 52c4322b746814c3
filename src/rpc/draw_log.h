#pragma once

#include <ATen/core/Generator.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "rpc/checkpoint.h"
#include "rpc/draw_archive.h"

namespace gradwire {

/// A log that records or replays the random draws of one call that is served for a checkpoint.
///
/// In the checkpoint's forward, the function draws from the default generators as any other does,
/// and the generator's state before each random operator is recorded. In the recomputation, each
/// operator runs from its recorded state, and the generator is then put back. Only the call's own
/// threads are watched, so a function that draws nothing is not affected by those that do.
///
/// The generators belong to the process, so all of its workers use one DrawArchive. Thread-safe.
class DrawLog {
 public:
  /// Use `open`.
  DrawLog(const DrawArchive::Key& key, const CheckpointTag& tag);
  DrawLog(const DrawLog&) = delete;
  DrawLog& operator=(const DrawLog&) = delete;
  ~DrawLog();

  static std::shared_ptr<DrawLog> open(PeerId caller, PeerId callee, GlobalId context,
                                       const CheckpointTag& tag);
  /// Null for 0, and once the log is destroyed.
  static std::shared_ptr<DrawLog> find(uint64_t id);
  /// From now on this thread's random operators go through the log that it inherits, if any.
  /// Returns the argument for `stop_watching`, or 0 if the thread is being watched already.
  static uint64_t start_watching();
  static void stop_watching(uint64_t watch);

  uint64_t id() const { return id_; }

  /// Records `call`, or in a replay returns the one that was recorded in its place.
  NestedCall note_call(const NestedCall& call);

  /// Call it before the result leaves. Returns the error if a replay drew other numbers.
  std::optional<std::string> close();

 private:
  class OperatorRun;

  void record(Draw draw);
  /// The draw that an operator is to repeat on `generator`, if there is one.
  std::optional<Draw> next_draw(const at::Generator& generator);
  void fail(const char* cause);

  const uint64_t id_;
  const DrawArchive::Key key_;
  const CheckpointPhase phase_;
  const DrawArchive::Found forward_;

  Mutex mutex_;
  DrawRecord recorded_ GUARDED_BY(mutex_);
  size_t draws_replayed_ GUARDED_BY(mutex_) = 0;
  size_t calls_replayed_ GUARDED_BY(mutex_) = 0;
  /// Whose generators the function has seeded itself, so that it needs no record.
  std::vector<c10::Device> seeded_ GUARDED_BY(mutex_);
  const char* cause_of_failure_ GUARDED_BY(mutex_) = nullptr;
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
