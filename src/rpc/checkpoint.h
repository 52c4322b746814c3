#pragma once

#include <cstdint>
#include <string_view>

#include "base/bytes.h"
#include "base/ids.h"

/// The caller's side of a call inside an activation checkpoint.
///
/// A checkpoint runs its region twice, and rewinds only its own process's generators in between.
/// So a call in the region carries a key that is the same both times, and the callee repeats the
/// random numbers that it drew under that key: see DrawLog.
namespace gradwire {

/// torch does not say whether a thread is in a checkpoint, so each phase also covers code that
/// only looks like one. That costs time, and changes no result.
enum class CheckpointPhase : uint8_t {
  kNone,
  /// Under saved-tensor hooks, or in the forward of a custom Function.
  kForward,
  /// In a backward pass, without gradients: a hook, or a `no_grad` block in a recomputed region.
  kBackward,
  /// In a backward pass, with gradients: a recomputation, of which only saved tensors are kept.
  kRecompute,
  /// The same, but the backward pass goes through the recomputed graph.
  kReentrant,
};

/// The part of a request that names the checkpoint that it is made in.
struct CheckpointTag {
  CheckpointPhase phase = CheckpointPhase::kNone;
  /// The backward pass retains its graph, so the region may be recomputed again.
  bool retained = false;
  uint64_t key = 0;

  void write(Writer& out) const {
    out.put(phase);
    if (phase != CheckpointPhase::kNone) out.put(retained).put(key);
  }

  static CheckpointTag read(Reader& in) {
    const CheckpointPhase phase = in.get_enum(CheckpointPhase::kReentrant);
    if (phase == CheckpointPhase::kNone) return {};
    return {phase, in.get<bool>(), in.get<uint64_t>()};
  }
};

/// A thread's place in a checkpoint: its own, or one inherited from a caller.
struct CheckpointState {
  CheckpointPhase phase = CheckpointPhase::kNone;
  bool retained = false;
  /// torch's number for the thread that ran the region's forward; 0 if that is a caller's.
  uint64_t forward_thread = 0;
  /// The id of the DrawLog of the call that this thread serves, or 0.
  uint64_t log = 0;

  static CheckpointState current();

  /// The tag of the next call. It leaves this process's random numbers as they are.
  CheckpointTag tag_call(PeerId callee, std::string_view function) const;
};

/// A guard that makes this thread inherit `state`, and watches its random operators for the log.
class CheckpointGuard {
 public:
  explicit CheckpointGuard(const CheckpointState& state);
  CheckpointGuard(const CheckpointGuard&) = delete;
  CheckpointGuard& operator=(const CheckpointGuard&) = delete;
  ~CheckpointGuard();

 private:
  const CheckpointState before_;
  /// From DrawLog::start_watching.
  const uint64_t watch_;
};

/// The `log` of this thread's CheckpointState.
uint64_t inherited_draw_log();

/// Whether this thread's own torch state is that of a checkpoint's forward.
bool is_in_checkpoint_forward();

}  // namespace gradwire
