#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "base/environment.h"
#include "base/mutex.h"
#include "cluster/work_tracker.h"
#include "rpc/message_codec.h"

namespace gradwire {

/// A queue of outgoing messages whose tensors an accelerator is still computing.
///
/// If the sender's streams are still busy, the message waits here as a copy, which those streams
/// make, and the sender goes on. It has blobs, so the protocol lets others overtake it.
/// Thread-safe.
class DeviceSendQueue {
 public:
  using Deliver = std::function<void(const OutgoingMessage&)>;
  using Fail = std::function<void(const std::string& reason)>;

  DeviceSendQueue(const Environment& env, const MessageCodec& codec, WorkTracker& work_tracker)
      : env_(env), codec_(codec), work_tracker_(work_tracker) {}

  /// For the thread that packed `outgoing`, whose tensors may change as soon as this returns.
  /// Calls `deliver`, now or on a pool thread. If that throws, or the device has failed, calls
  /// `fail`; a `deliver` that throws must have withdrawn the message.
  ///
  /// Tensors that have a LastWrite wait only for that. Unless the message answers a fetch, it must
  /// have ended, or the sender's next write could overtake the read.
  void send(PeerId to, OutgoingMessage outgoing, Deliver deliver, Fail fail, bool is_fetch = false);

 private:
  struct PendingSend;
  /// A message waits only behind those for the same worker and from the same stream, and a fetch
  /// that does not wait for its stream only behind its like.
  using QueueKey = std::tuple<PeerId, DeviceId, c10::StreamId, bool>;

  bool keep_copy(PendingSend& pending);
  static void copy_host_blobs(PendingSend& pending);
  void enqueue(std::shared_ptr<PendingSend> pending);
  void drain(QueueKey key);
  void post(PendingSend& pending);
  void release(PendingSend& pending);

  const Environment& env_;
  const MessageCodec& codec_;
  WorkTracker& work_tracker_;

  Mutex mutex_;
  /// A queue is here while a pool thread drains it.
  std::map<QueueKey, std::deque<std::shared_ptr<PendingSend>>> queues_ GUARDED_BY(mutex_);
  size_t copied_bytes_ GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire
