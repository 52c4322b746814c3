#pragma once

#include <c10/util/SmallVector.h>

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <tuple>
#include <unordered_map>

#include "remote_tensor/instruction.h"
#include "wire/payload.h"

namespace gradwire {

/// An instruction as its owner has it.
struct ArrivedInstruction {
  InstructionHeader header;
  std::span<const at::Tensor> attached;
  Reader body;
  /// Owns the memory of the two above.
  std::shared_ptr<const Payload> batch;
};

/// An owner's scheduler for the instructions of one driver. For one thread at a time.
///
/// Instructions outside a pipeline run in order of arrival, and so do those of one item, unless
/// they may overtake. Otherwise an instruction waits only for earlier ones that use its storages.
/// Among those that are ready, it first runs sends, then what another worker or the driver waits
/// for, and then the oldest item's. That gives a 1F1B schedule whose bubbles are filled with weight
/// gradients.
class InstructionQueue {
 public:
  /// Identifies an instruction in the queue. They count from 1.
  using Number = uint64_t;

  /// One that `is_held` stays in the queue until it is released.
  Number add(ArrivedInstruction instruction, bool is_held = false);
  void release(Number number);

  /// The instruction to run now, or null. It stays valid until `finish`.
  const ArrivedInstruction* next();
  /// Returns the storages that were waiting for it in order to be freed.
  std::vector<StorageId> finish();

  /// False if queued instructions use the storage. `finish` then returns it after the last.
  bool try_free(StorageId storage);

 private:
  struct Entry {
    ArrivedInstruction instruction;
    bool is_awaited = false;
    /// A new item waits for the end of this one's, so it runs once the awaited ones of that have.
    bool is_due = false;
    bool is_finished = false;
    size_t unmet = 0;
    c10::SmallVector<Number, 4> prerequisites = {};
    c10::SmallVector<Number, 4> dependents = {};
    std::vector<StorageId> to_free = {};
  };
  /// The queued instructions that use a storage. Finished ones may be left among them.
  struct Users {
    Number writer = 0;
    c10::SmallVector<Number, 4> readers = {};
  };
  /// The lowest runs first.
  using Rank = std::tuple<bool, bool, ItemId, bool, Number>;

  /// Null if it has finished.
  Entry* find(Number number);
  Rank rank_of(Number number);
  void require(Number dependent, Number prerequisite);
  void require_users(Number number, const StorageUse& use);
  Number creator_of_storage(StorageId storage) const;
  void promote(Number number, bool Entry::*flag);
  void mark_awaited(Number goal);

  /// From the oldest that has not finished, whose number is `first_`.
  std::deque<Entry> entries_;
  Number first_ = 1;
  Number running_ = 0;
  std::set<Rank> ready_;
  /// The newest instruction of each item, and under ItemId() that outside any.
  std::map<ItemId, Number> newest_;
  size_t in_items_ = 0;
  /// These two are filled only while items have instructions here.
  std::unordered_map<StorageId, Users> users_;
  std::unordered_map<StorageId, Number> creators_;  // by the first id of the results
};

}  // namespace gradwire
