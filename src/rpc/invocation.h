#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "base/promise.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"
#include "device/streams.h"
#include "rpc/device_send_queue.h"
#include "rpc/inbound_call_table.h"
#include "rpc/message_codec.h"
#include "rpc/request.h"

namespace gradwire {

class DrawLog;
class LastWrite;

/// A value of the embedder's language that stays on its worker.
class OwnedObject {
 public:
  virtual ~OwnedObject() = default;

  /// Throws if this kind of value cannot be sent.
  virtual Payload encode() const = 0;
  /// For a reader of any language.
  virtual Payload encode_cross_language() const { return encode(); }

  /// For the thread that stores the value, before any other sees it.
  void record_streams();
  /// Orders this thread's accelerator streams after the work that made the value.
  void sync_streams() {
    stream_sync_.wait([this] { return encode().tensors; });
  }

 private:
  /// Those that can be found cheaply, and without running the user's code.
  virtual std::vector<at::Tensor> plain_tensors() const { return {}; }

  StreamSync stream_sync_;
  std::vector<std::shared_ptr<const LastWrite>> last_writes_;
};

using Slot = Promise<std::shared_ptr<OwnedObject>>;

/// One request, on the worker that serves it. Any thread may end it, and the first to do so wins.
/// Dropping it unanswered fails the call.
class Invocation {
 public:
  Invocation(const Environment& env, Peers& peers, const MessageCodec& codec,
             DeviceSendQueue& send_queue, PeerId caller, uint64_t call, Request request,
             IncomingMessage incoming, WorkTracker::Token token);
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;
  ~Invocation();

  PeerId caller() const { return caller_; }
  uint64_t number() const { return call_; }
  bool has_ended() const { return ended_; }
  const Request& request() const { return request_; }
  const CallScope& scope() const { return scope_; }

  /// Call it at most once.
  Payload take_arguments() { return codec_.open(std::move(incoming_)); }

  /// From now on the outcome goes to `slot`, and the reply has no value.
  void keep_in(std::shared_ptr<Slot> slot) { slot_ = std::move(slot); }
  bool keeps_result() const { return slot_ != nullptr; }

  /// Keeps `result`, or encodes it and replies, as the caller asked.
  void finish(std::shared_ptr<OwnedObject> result);
  /// If `result` cannot be sent, the call fails with the reason.
  void reply(const Payload& result);

  /// Adds the function and this worker's name to `description`, from Embedder::describe.
  void fail_here(Failure description);
  void fail_here(const std::exception_ptr& error) { fail_here(env_->embedder.describe(error)); }
  void fail(const Failure& failure);

  InboundCallTable::ListNode list_node;
  /// The size of the request's frame, for FlowControl.
  size_t request_bytes = 0;

 private:
  void close_draw_log() const;
  OutgoingMessage pack(const Payload& result) const;
  void send_from_device(OutgoingMessage outgoing) const;

  const std::shared_ptr<const Environment> env_;
  Peers& peers_;
  const MessageCodec& codec_;
  DeviceSendQueue& send_queue_;
  const PeerId caller_;
  const uint64_t call_;
  const Request request_;
  const std::shared_ptr<DrawLog> draws_;  // null unless the call is in a checkpoint
  const CallScope scope_;
  IncomingMessage incoming_;
  std::atomic<bool> ended_ = false;
  std::shared_ptr<Slot> slot_;
  WorkTracker::Token token_;  // passes to the thread that sets `ended_`
};

/// The executor of the functions of one language.
class Runner {
 public:
  virtual ~Runner() = default;

  /// Called in the caller's CallScope. Ends `invocation`, now or later; throwing fails it.
  virtual void run(const std::shared_ptr<Invocation>& invocation) = 0;
};

}  // namespace gradwire
