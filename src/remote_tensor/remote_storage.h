#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "remote_tensor/instruction_stream.h"

namespace gradwire {

struct Mirror;

/// What a storage is to the model, which decides where the operators on it run.
struct StorageRole {
  enum class Kind : uint8_t { kActivation, kComputedFromParameters, kParameter };

  Kind kind = Kind::kActivation;
  /// The name of the parameter's module, for traces and errors. Null for an activation.
  std::shared_ptr<const std::string> module = nullptr;
};

/// A storage whose bytes are on another worker, its owner, for as long as this lives. A *remote
/// tensor* is an ordinary CPU tensor over one, so views, aliases and autograd need nothing special.
/// Access to the data throws. Thread-safe.
class RemoteStorage final : public c10::StorageImpl {
 public:
  RemoteStorage(InstructionStream& stream, StorageId id, size_t bytes, StorageRole role);
  RemoteStorage(const RemoteStorage&) = delete;
  RemoteStorage& operator=(const RemoteStorage&) = delete;
  ~RemoteStorage() override { stream->release(id); }

  /// For a storage that the owner has, or will have by the next instruction.
  static c10::Storage adopt(InstructionStream& stream, StorageId id, size_t bytes,
                            StorageRole role = {});
  static c10::Storage allocate(InstructionStream& stream, size_t bytes, StorageRole role = {});

  /// Null unless `tensor` is remote.
  static RemoteStorage* of(const at::Tensor& tensor);

  /// Grows it to at least `bytes`.
  void reserve(size_t bytes);

  /// A *replica* is a copy on another owner, which serves reads there until the next write.
  /// The result is undefined if there is none.
  c10::Storage replica_on(const InstructionStream& other);
  void add_replica(const InstructionStream& other, c10::Storage replica);
  void drop_replicas();

  /// Comes before each use, and keeps the items of pipelines to the order of a plain loop. An item
  /// waits for its turn before it changes a storage that is not its own, or reads one that changes.
  void order_use(bool is_written);

  /// Counts those through `.data` too, which no version counter does.
  uint64_t writes() const { return writes_; }

  std::shared_ptr<Mirror> mirror();
  void set_mirror(std::shared_ptr<Mirror> mirror);

  const std::shared_ptr<InstructionStream> stream;
  const StorageId id;
  const StorageRole role;

 private:
  struct Replica {
    const InstructionStream* stream;
    uint32_t epoch;  // a failure may have kept it from being filled
    c10::Storage storage;
  };

  const ItemId creator_;
  /// The serial number of the newest pipeline when it was made.
  const uint64_t made_during_;
  std::atomic<uint64_t> writes_ = 0;

  Mutex mutex_;
  /// The same when it was last written by others than its creator.
  uint64_t written_during_ GUARDED_BY(mutex_) = 0;
  /// Of each pipeline, the newest item that has read it without its turn since then.
  c10::SmallVector<ItemId, 1> early_readers_ GUARDED_BY(mutex_);
  std::vector<Replica> replicas_ GUARDED_BY(mutex_);
  std::shared_ptr<Mirror> mirror_ GUARDED_BY(mutex_);
};

/// Where a tensor is, or where an operator runs: an owner's stream, or null for the driver.
using Site = InstructionStream*;

inline Site site_of(const at::Tensor& tensor) {
  const RemoteStorage* storage = RemoteStorage::of(tensor);
  return storage != nullptr ? storage->stream.get() : nullptr;
}

}  // namespace gradwire
