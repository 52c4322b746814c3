#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "base/ids.h"
#include "base/mutex.h"
#include "remote_tensor/instruction.h"
#include "wire/payload.h"

namespace gradwire {

class TensorClient;

/// A driver's queue of instructions for one owner, which runs them as if in order. Thread-safe.
///
/// Instructions leave in batches: when one is urgent, when they add up to enough work, or after a
/// few milliseconds.
class InstructionStream {
 public:
  InstructionStream(TensorClient& client, PeerId owner) : client(client), owner(owner) {}

  TensorClient& client;
  const PeerId owner;
  /// Whether the owner has said that it draws on an accelerator, and so needs only a seed.
  std::atomic<bool> takes_seeds = false;

  const std::string& owner_name() const;
  /// Keeps the stream, and so its worker, in memory.
  std::shared_ptr<InstructionStream> share();

  /// Call it before a group of instructions that belong together. Raises an earlier instruction's
  /// failure or the owner's loss, and waits if the owner is far behind.
  void check();

  /// Never waits for the owner.
  void append(Instruction instruction);
  /// Waits for the reply, and raises the instruction's failure.
  Payload request(Instruction instruction);

  /// Waits until the owner has run the instructions of `item`, or without one all. Returns the time
  /// that it has worked for this driver.
  Duration synchronize(ItemId item = {});
  bool is_lost() const { return lost_; }

  /// Frees a storage after the instructions so far. May be called under any lock.
  void release(StorageId storage);

  void flush();

  /// The description of an operator's results that the owner gave for `signature`, or null.
  std::shared_ptr<const std::string> find_results(const std::string& signature);
  void note_results(std::string signature, std::string description);

 private:
  friend class TensorClient;

  void enqueue(Instruction instruction, uint64_t request);
  void write_releases() REQUIRES(mutex_);
  void send_batch() REQUIRES(mutex_);

  std::atomic<bool> lost_ = false;
  /// Since the owner's last reply.
  std::atomic<size_t> unconfirmed_bytes_ = 0;

  Mutex mutex_;
  Writer batch_ GUARDED_BY(mutex_);
  std::vector<at::Tensor> attached_ GUARDED_BY(mutex_);
  uint64_t batches_sent_ GUARDED_BY(mutex_) = 0;
  size_t count_ GUARDED_BY(mutex_) = 0;
  size_t work_ GUARDED_BY(mutex_) = 0;

  Mutex released_mutex_;
  std::vector<StorageId> released_ GUARDED_BY(released_mutex_);

  Mutex results_mutex_;
  std::unordered_map<std::string, std::shared_ptr<const std::string>> results_
      GUARDED_BY(results_mutex_);
};

}  // namespace gradwire
