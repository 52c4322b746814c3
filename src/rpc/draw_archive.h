#pragma once

#include <ATen/core/Tensor.h>

#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "base/ids.h"
#include "base/mutex.h"

namespace gradwire {

/// One operator's use of a default generator.
struct Draw {
  c10::Device device;
  /// The generator's state before the operator.
  at::Tensor state;
  /// Its positions before and after, from `position_of`.
  uint64_t start = 0;
  uint64_t end = 0;
};

/// A call made by a function that is itself called in a checkpoint.
struct NestedCall {
  /// The result and the argument of `advance_generator_counter`.
  uint64_t counter = 0;
  uint32_t step = 0;
  uint64_t key = 0;
};

/// The draws and nested calls of one call, from which its random numbers can be repeated.
struct DrawRecord {
  std::vector<Draw> draws;
  std::vector<NestedCall> calls;
};

/// A bounded store of DrawRecords, between a checkpoint's forward and its recomputation.
/// Thread-safe.
class DrawArchive {
 public:
  struct Key {
    PeerId caller;
    PeerId callee;
    GlobalId context;
    uint64_t call;

    auto operator<=>(const Key&) const = default;
  };
  struct Found {
    std::shared_ptr<const DrawRecord> record;
    /// Two forwards had this key and drew different numbers. There is no record then.
    bool ambiguous = false;
  };

  /// Beyond this, the oldest records are dropped.
  static constexpr size_t kMostBytes = size_t{64} << 20;
  /// Of those that have been replayed. An inner checkpoint replays its calls once more.
  static constexpr size_t kMostReplayed = 256;

  void store(const Key& key, DrawRecord record);
  /// `retained` says that another replay is to be expected.
  Found replay(const Key& key, bool retained);

 private:
  struct Entry {
    Key key;
    Found found;
    size_t bytes;
    bool replayed = false;
  };
  using Entries = std::list<Entry>;

  void erase(Entries::iterator entry) REQUIRES(mutex_);

  Mutex mutex_;
  Entries waiting_ GUARDED_BY(mutex_);  // these two have the oldest first
  Entries replayed_ GUARDED_BY(mutex_);
  std::map<Key, Entries::iterator> index_ GUARDED_BY(mutex_);
  size_t bytes_ GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire
