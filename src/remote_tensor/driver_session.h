#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <variant>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"
#include "remote_tensor/instruction_queue.h"
#include "remote_tensor/operator_runner.h"
#include "rpc/device_send_queue.h"

namespace gradwire {

/// What an owner holds for one driver: its storages, and its instructions, which one pool thread at
/// a time runs. Thread-safe.
class DriverSession : public std::enable_shared_from_this<DriverSession> {
 public:
  /// A tensor from another owner, or why that has none to send.
  using Transfer = std::variant<IncomingMessage, Failure>;

  DriverSession(const Environment& env, Peers& peers, const MessageCodec& codec,
                DeviceSendQueue& send_queue, WorkTracker& work_tracker, PeerId driver,
                c10::Device device)
      : env_(env),
        peers_(peers),
        codec_(codec),
        send_queue_(send_queue),
        work_tracker_(work_tracker),
        driver_(driver),
        storages_(device) {}

  /// These three run under the rules of Network::Listener. Batches are numbered from 0, since one
  /// with tensors may be overtaken.
  void add_batch(uint64_t number, IncomingMessage batch);
  void add_transfer(uint64_t id, Transfer transfer);
  void note_loss() { note_arrival(); }

  size_t storages() const { return storages_.size(); }

 private:
  using Decoded = ArrivedInstruction;
  struct AwaitedTransfer {
    PeerId from;
    InstructionQueue::Number receive;
  };

  void note_arrival();
  void run_instructions();
  void take_arrivals();
  void queue_batch(IncomingMessage batch);
  void release_receives();
  void count_busy_time();
  void run(const Decoded& instruction);
  Payload execute(const Decoded& instruction);
  void send(PeerId to, const Writer& head, const Payload& payload);
  void run_send(const Decoded& instruction);
  void run_receive(const Decoded& instruction);
  void enter_module(const InstructionHeader& header, std::string_view name);
  void end_spans();
  Failure describe_current_error(const Decoded& instruction);
  bool has_failed(uint32_t epoch) const { return epoch <= failed_epoch_; }
  void fail_epoch(uint32_t epoch, Failure failure);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  DeviceSendQueue& send_queue_;
  WorkTracker& work_tracker_;
  const PeerId driver_;
  /// Whether anything has come since the last `take_arrivals`. Written under `mutex_`.
  std::atomic<bool> has_arrivals_ = false;

  // These belong to the thread that runs the instructions.
  InstructionQueue queue_;
  /// By the ids of the transfers.
  std::unordered_map<uint64_t, AwaitedTransfer> awaited_;
  bool is_abandoned_ = false;
  Duration busy_{};
  TimePoint busy_until_;
  StorageTable storages_;
  OperatorRunner operators_{storages_};
  uint32_t failed_epoch_ = 0;
  Failure failure_;
  /// That of the last parameter used.
  std::string module_;
  /// The item and the pass that `item_span_` shows.
  std::pair<ItemId, bool> traced_item_;
  std::optional<Span> item_span_;
  std::optional<Span> module_span_;

  Mutex mutex_;
  std::deque<IncomingMessage> batches_ GUARDED_BY(mutex_);
  uint64_t next_batch_ GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, IncomingMessage> early_batches_ GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, Transfer> transfers_ GUARDED_BY(mutex_);
  bool running_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
