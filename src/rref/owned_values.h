#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "rpc/invocation.h"

namespace gradwire {

/// The table of the values that this worker owns, with a reference count per holder, so that a
/// holder's death drops just its own. A value is freed with its last reference. Thread-safe.
class OwnedValues {
 public:
  OwnedValues(const Environment& env, Peers& peers);

  /// Notes that the value is being made, and counts a reference for `creator`. Returns where it
  /// goes.
  std::shared_ptr<Slot> begin_creation(GlobalId id, PeerId creator);

  /// A reference can come before the request that creates the value, or after a dead holder took
  /// the value with it. Only the creator can tell which, so this asks the creator.
  void add_ref(GlobalId id, PeerId holder);
  /// For a value whose creation this worker is about to ask of itself.
  void add_first_ref(GlobalId id);
  void drop_ref(GlobalId id, PeerId holder);

  /// The caller must hold a reference, and must not drop the slot on the I/O thread.
  std::shared_ptr<Slot> slot(GlobalId id);

  size_t size();

 private:
  struct Entry {
    std::shared_ptr<Slot> slot = std::make_shared<Slot>();
    std::map<PeerId, size_t> refs;
    bool creation_begun = false;
  };

  void fail_unless_begun(GlobalId id, const Failure& failure);
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;

  Mutex mutex_;
  std::unordered_map<GlobalId, Entry> entries_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
