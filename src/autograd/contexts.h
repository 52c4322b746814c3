#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "autograd/unused_gradients.h"
#include "cluster/peers.h"

namespace gradwire {

class ContextState;

/// The autograd contexts that have reached this worker. Thread-safe.
///
/// A context lives until its creator releases it or is lost. Whoever learns of one from a third
/// worker subscribes at the creator. A release is a census, "of my contexts below this id only
/// these live", which is all that a worker must remember to keep late messages from reviving any.
class Contexts {
 public:
  Contexts(const Environment& env, Peers& peers);

  /// For the time before the worker starts. Runs under the rules of Network::Listener.
  void on_release(std::function<void(GlobalId)> routine) { on_release_ = std::move(routine); }

  /// Creates a context and makes it this thread's. Throws if the thread has one.
  GlobalId enter();
  /// Takes it off this thread, and releases it everywhere.
  void leave(GlobalId id);

  /// Makes a live context this thread's, and returns what to give CallScope::exchange_context to
  /// undo that. Throws if the thread has another.
  GlobalId attach(GlobalId id);

  /// Null if the context is not here.
  std::shared_ptr<ContextState> find(GlobalId id);
  /// Throws `not_found` instead.
  std::shared_ptr<ContextState> get(GlobalId id);
  bool contains(GlobalId id);
  Failure not_found(GlobalId id) const;

  /// A message that names the context `id` is about to leave, or has come.
  void note_outgoing(PeerId to, GlobalId id);
  void note_incoming(PeerId from, GlobalId id);

  size_t size();
  std::vector<std::pair<GlobalId, std::shared_ptr<ContextState>>> all();

  UnusedGradients unused_gradients;

 private:
  struct Entry {
    std::shared_ptr<ContextState> state;
    std::set<PeerId> reached = {};  // on the creator only
  };
  struct Census {
    uint64_t version = 0;
    GlobalId below = 0;
    std::vector<GlobalId> live = {};  // sorted

    bool is_released(GlobalId id) const;
  };

  bool note_message(GlobalId id);
  void release(GlobalId id);
  Writer take_census();
  void on_census(PeerId creator, Census census);
  void drop_if(PeerId creator, const std::function<bool(GlobalId)>& released);

  const Environment& env_;
  Peers& peers_;
  std::function<void(GlobalId)> on_release_;

  std::mutex mutex_;  // guards everything below
  std::map<GlobalId, Entry> entries_;
  std::unordered_map<PeerId, Census> censuses_;
  uint64_t next_number_ = 1;
  uint64_t census_version_ = 0;
};

}  // namespace gradwire
