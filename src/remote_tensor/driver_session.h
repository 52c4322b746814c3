#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <variant>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"
#include "remote_tensor/operator_runner.h"
#include "rpc/message_codec.h"

namespace gradwire {

/// What an owner holds for one driver: its storages, and its instructions, which one pool thread at
/// a time runs in order. Thread-safe.
class DriverSession : public std::enable_shared_from_this<DriverSession> {
 public:
  /// A tensor from another owner, or why that has none to send.
  using Transfer = std::variant<IncomingMessage, Failure>;

  DriverSession(const Environment& env, Peers& peers, const MessageCodec& codec,
                WorkTracker& work_tracker, PeerId driver)
      : env_(env), peers_(peers), codec_(codec), work_tracker_(work_tracker), driver_(driver) {}

  /// These three run under the rules of Network::Listener.
  void add_batch(IncomingMessage batch);
  void add_transfer(uint64_t id, Transfer transfer);
  void note_loss() { changed_.set(); }

  size_t storages() const { return storages_.size(); }

 private:
  struct Decoded {
    Opcode opcode;
    uint32_t epoch;
    /// 0 if the driver does not wait for it.
    uint64_t request;
    std::span<const at::Tensor> attached;
    Reader body;
  };

  void run_batches();
  void run_batch(IncomingMessage batch);
  void run(const Decoded& instruction);
  Payload execute(Decoded instruction);
  void run_send(Decoded instruction);
  void run_receive(Decoded instruction);
  Transfer await_transfer(PeerId from, uint64_t id);
  void enter_module(std::string_view name);
  Failure describe_current_error(const Decoded& instruction);
  bool has_failed(uint32_t epoch) const { return epoch <= failed_epoch_; }
  void fail_epoch(uint32_t epoch, Failure failure);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  WorkTracker& work_tracker_;
  const PeerId driver_;
  Event changed_;

  // These belong to the thread that runs the instructions.
  StorageTable storages_;
  OperatorRunner operators_{storages_};
  uint32_t failed_epoch_ = 0;
  Failure failure_;
  /// That of the last parameter used.
  std::string module_;
  std::optional<Span> module_span_;

  Mutex mutex_;
  std::deque<IncomingMessage> batches_ GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, Transfer> transfers_ GUARDED_BY(mutex_);
  bool running_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
