#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "autograd/send_leases.h"
#include "autograd/unused_gradients.h"
#include "base/mutex.h"
#include "cluster/peers.h"

namespace gradwire {

class ContextState;
struct SendId;

/// The table of the autograd contexts that have reached this worker. Thread-safe.
///
/// A context lives until its creator releases it or is lost. A worker that learns of a context from
/// a third worker subscribes at the creator. A release message lists the creator's live contexts
/// below some id. A worker keeps only the latest list, which is enough to stop a late message from
/// reviving a context.
///
/// An implicit context stays until its creator is lost, but its own state holds no Sends: those
/// are in `leases`.
class Contexts {
 public:
  Contexts(const Environment& env, Peers& peers);

  /// For the time before the worker starts. Runs under the rules of Network::Listener.
  void on_release(std::function<void(GlobalId)> routine) { on_release_ = std::move(routine); }

  /// Creates a context and makes it this thread's. Throws if the thread has one, unless that is
  /// implicit.
  GlobalId enter();
  /// Puts this thread back into `outer`, and releases the context on every worker.
  void leave(GlobalId id, GlobalId outer = 0);

  /// Puts this thread into this worker's implicit context, unless it has a context or no gradients.
  /// Returns what to give CallScope::exchange_context to undo that.
  GlobalId enter_implicit();

  /// Makes a live context this thread's, and returns what to give CallScope::exchange_context to
  /// undo that. Throws if the thread has another that is not implicit.
  GlobalId attach(GlobalId id);

  /// Null if the context is not here.
  std::shared_ptr<ContextState> find(GlobalId id);
  /// Throws `not_found` instead.
  std::shared_ptr<ContextState> get(GlobalId id);
  /// The state that has the Send `id`, if any has.
  std::shared_ptr<ContextState> state_of(const SendId& id);
  bool contains(GlobalId id);
  Failure not_found(GlobalId id) const;

  /// A message that names the context `id` is about to leave, or has come.
  void note_outgoing(PeerId to, GlobalId id);
  void note_incoming(PeerId from, GlobalId id);

  /// The explicit contexts, and the messages whose Sends are kept in implicit ones.
  size_t size();
  /// Each state, with its context.
  std::vector<std::pair<GlobalId, std::shared_ptr<ContextState>>> all();

  UnusedGradients unused_gradients;
  SendLeases leases;

 private:
  struct Entry {
    std::shared_ptr<ContextState> state;
    std::set<PeerId> subscribers = {};  // on the creator only
  };
  struct LiveContexts {
    uint64_t version = 0;
    GlobalId below = 0;
    std::vector<GlobalId> live = {};  // sorted

    bool is_released(GlobalId id) const;
  };

  bool note_message(GlobalId id);
  void release(GlobalId id);
  Writer release_message() REQUIRES(mutex_);
  void on_release_message(PeerId creator, LiveContexts snapshot);
  void drop_if(PeerId creator, const std::function<bool(GlobalId)>& released);

  const Environment& env_;
  Peers& peers_;
  std::function<void(GlobalId)> on_release_;

  Mutex mutex_;
  std::map<GlobalId, Entry> entries_ GUARDED_BY(mutex_);
  std::unordered_map<PeerId, LiveContexts> live_by_creator_ GUARDED_BY(mutex_);
  uint64_t next_number_ GUARDED_BY(mutex_) = 1;
  uint64_t live_version_ GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire
