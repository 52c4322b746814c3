#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <map>
#include <memory>
#include <unordered_map>

#include "base/mutex.h"
#include "base/promise.h"
#include "base/unobserved_error.h"
#include "cluster/peers.h"
#include "remote_tensor/instruction_stream.h"
#include "rpc/message_codec.h"

namespace gradwire {

/// The driver's side of remote tensors: a stream for each owner, their replies and their failures.
/// Thread-safe.
///
/// An instruction that fails while nobody waits for it ends the current *epoch*. Its owner skips
/// the rest of that epoch, and so does each owner that needed a result of it. Every thread that
/// gave instructions in the epoch gets the failure at its next check.
class TensorClient {
 public:
  TensorClient(const Environment& env, Peers& peers, const MessageCodec& codec);

  InstructionStream& stream_to(PeerId owner);

  /// The first of kIdsPerInstruction new ids, above all earlier ones.
  StorageId new_ids() { return next_number_++ * kIdsPerInstruction; }

  /// That of this thread's last check.
  static uint32_t epoch_of_this_thread();

  /// Raises the failure that has ended an epoch since this thread's last check.
  void check();
  /// Waits until every live owner has run its instructions, and raises a failure among them.
  /// Returns the time that each has worked for this driver.
  std::map<PeerId, Duration> synchronize();
  /// Has each live owner run its instructions so far before any later one. Returns their number.
  size_t add_barrier();

  /// Keeps remote draws from overlapping, which would give them the same numbers.
  std::mutex generator_mutex;

 private:
  friend class InstructionStream;

  struct PendingReply {
    PeerId owner;
    std::shared_ptr<Promise<IncomingMessage>> reply;
  };

  [[noreturn]] void raise_loss(PeerId owner);
  Failure loss_of(PeerId owner);
  void send(PeerId owner, uint64_t number, const Payload& batch);
  Payload await_reply(PeerId owner, c10::function_ref<void(uint64_t request)> send_request);
  std::shared_ptr<Promise<IncomingMessage>> take_request(PeerId owner, uint64_t request);
  void flush_soon();
  std::vector<InstructionStream*> streams();
  void end_epoch(uint32_t epoch, Failure failure);
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  /// Tells this client from those of the process's earlier jobs.
  const uint64_t serial_;
  std::atomic<uint64_t> next_number_ = 1;
  std::atomic<uint32_t> epoch_ = 1;  // written under `mutex_`
  std::atomic<bool> flush_due_ = false;

  Mutex mutex_;
  std::map<PeerId, InstructionStream> streams_ GUARDED_BY(mutex_);  // never erased
  std::unordered_map<uint64_t, PendingReply> requests_ GUARDED_BY(mutex_);
  /// What ended the last epoch.
  Failure failure_ GUARDED_BY(mutex_);
  std::shared_ptr<UnobservedError> unobserved_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
