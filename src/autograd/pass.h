#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <unordered_map>

#include "autograd/pass_options.h"
#include "base/environment.h"
#include "base/mutex.h"
#include "rpc/message_codec.h"

namespace gradwire {

/// The state of one backward pass on one worker: the gradients that have come, and whether it has
/// failed. Any thread may report to it or drop it. One thread waits on it.
class Pass {
 public:
  /// A gradient, or a message that there is none.
  struct Arrival {
    GlobalId send;
    PeerId from;
    /// Its place among all that `from` posted in this pass.
    uint64_t order;
    IncomingMessage incoming;
  };

  /// Thrown by the waits below once `failure` is set.
  struct Stopped : Error {
    using Error::Error;
  };

  Pass(const Environment& env, GlobalId id) : id(id), since(env.scheduler.now()), env_(env) {}

  const GlobalId id;
  const TimePoint since;
  /// These four are set before the pass runs, by the thread that starts it.
  PassOptions options;
  /// Whether the user's own engine call runs this subgraph, so that each Send waits for its own
  /// gradient.
  bool engine_driven = false;
  /// How long one wait may see no progress. Zero means for ever: only the root times a pass out.
  Duration timeout = Duration::zero();
  std::function<Failure(const std::set<PeerId>& unfinished)> timed_out;

  std::atomic<uint64_t> gradients_posted = 0;

  void deliver(Arrival arrival);
  Arrival take(GlobalId send);
  Arrival take_any();

  /// The first failure stands.
  void fail(Failure failure);
  std::optional<Failure> failure();
  void check();

  /// Records the workers and contexts whose loss fails the pass.
  void depend_on(std::set<PeerId> peers, std::set<GlobalId> contexts);
  bool needs_peer(PeerId peer);
  bool needs_context(GlobalId context);

  /// On the root: the workers that have been started and have not reported their end.
  void expect(PeerId peer);
  void note_finished(PeerId peer);
  /// All of them the first time, then none.
  std::set<PeerId> take_peers_to_abort();
  /// Throws Stopped at a failure.
  void await_peers();
  /// After a failure, waits until no peer writes gradients any more, unless time has run out or
  /// the user has interrupted.
  void await_aborted_peers();

 private:
  using Inbox = std::unordered_map<GlobalId, Arrival>;

  /// Waits until `is_done` returns true. It is called with `mutex_` held.
  template <class IsDone>
  void wait_until(const IsDone& is_done);
  void throw_if_failed() const REQUIRES(mutex_);

  const Environment& env_;
  Event changed_;

  Mutex mutex_;
  Inbox inbox_ GUARDED_BY(mutex_);
  std::deque<GlobalId> arrival_order_ GUARDED_BY(mutex_);
  std::optional<Failure> failure_ GUARDED_BY(mutex_);
  std::set<PeerId> peers_ GUARDED_BY(mutex_);
  std::set<GlobalId> contexts_ GUARDED_BY(mutex_);
  std::set<PeerId> unfinished_ GUARDED_BY(mutex_);
  bool aborted_ GUARDED_BY(mutex_) = false;
  bool timed_out_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
