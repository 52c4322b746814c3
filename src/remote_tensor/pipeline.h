#pragma once

#include <ATen/core/Generator.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "remote_tensor/instruction.h"

namespace gradwire {

class InstructionStream;
class PipelineItem;

/// The driver's state of one `gradwire.pipeline`: calls of one function, its *items*, that run on
/// threads of their own and must have the effects of a plain loop. Thread-safe.
///
/// The item whose result the caller waits for has the *turn*. Only that one may run a backward pass
/// or change what the items share. See docs/internals/pipeline.md.
class Pipeline {
 public:
  /// At most `in_flight` items have instructions on the owners. Their generators' seeds follow from
  /// `seed`.
  static std::shared_ptr<Pipeline> create(uint64_t in_flight, uint64_t seed);
  /// Null once the pipeline of `item` has been destroyed.
  static std::shared_ptr<Pipeline> of(ItemId item);
  /// That of the newest pipeline. They count from 1.
  static uint64_t newest_serial();

  /// The caller has taken the results before `index`, and has begun the items before `begun`.
  /// Throws the reason if a change has overtaken the item.
  void give_turn(uint64_t index, uint64_t begun);
  /// Cancels each item when it asks for a turn that it has not had.
  void refuse_turns();
  /// Cancels all items, at their next operator or at once if they wait.
  void cancel();
  /// `what` has been changed, and `reader` had used it without its turn. If that item is still to
  /// come, this cancels all that are, and `give_turn` fails.
  void note_change(ItemId reader, const char* what);
  /// The same for a change by the caller that any later item of any pipeline may have missed.
  static void note_change_for_all(const char* what);

  /// Stays the same while no item gives an operator, and the one with the turn waits for no owner.
  uint64_t progress();

 private:
  friend class PipelineItem;

  Pipeline(uint64_t serial, uint64_t in_flight, uint64_t seed)
      : serial_(serial), in_flight_(in_flight), seed_(seed) {}

  void cancel_from(uint64_t index) REQUIRES(mutex_);
  void cancel_later_items(const char* what) REQUIRES(mutex_);
  void wake(uint64_t index) REQUIRES(mutex_);
  void wake_all() REQUIRES(mutex_);

  static constexpr uint64_t kNoItem = UINT64_MAX;

  const uint64_t serial_;
  const uint64_t in_flight_;
  const uint64_t seed_;

  // These are written under `mutex_`.
  std::atomic<uint64_t> turn_ = 0;
  std::atomic<uint64_t> cancelled_from_ = kNoItem;
  /// The item that may dispatch operators. Threads that did so at once would fight for the GIL.
  std::atomic<uint64_t> dispatcher_ = kNoItem;
  std::atomic<uint64_t> oldest_candidate_ = kNoItem;
  /// Whether the first item has shown what the function changes, so that the others may start.
  std::atomic<bool> is_open_ = false;
  /// Grows while the dispatcher works.
  std::atomic<uint64_t> operators_ = 0;

  Mutex mutex_;
  std::map<uint64_t, PipelineItem*> items_ GUARDED_BY(mutex_);
  /// The items that wait to be the dispatcher.
  std::set<uint64_t> candidates_ GUARDED_BY(mutex_);
  /// For each item that has ended, the owners that may still have instructions of it.
  std::map<uint64_t, std::vector<std::shared_ptr<InstructionStream>>> owners_ GUARDED_BY(mutex_);
  uint64_t begun_ GUARDED_BY(mutex_) = 0;
  bool refuses_turns_ GUARDED_BY(mutex_) = false;
  /// Whether items take their turn before they start.
  bool is_sequential_ GUARDED_BY(mutex_) = false;
  std::optional<std::string> conflict_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
