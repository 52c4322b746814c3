#pragma once

#include <map>
#include <memory>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"
#include "rpc/device_send_queue.h"

namespace gradwire {

class DriverSession;

/// The owner's side of remote tensors: a session for each driver, until that is lost. Thread-safe.
class TensorServer {
 public:
  TensorServer(const Environment& env, Peers& peers, const MessageCodec& codec,
               DeviceSendQueue& send_queue, WorkTracker& work_tracker)
      : env_(env),
        peers_(peers),
        codec_(codec),
        send_queue_(send_queue),
        work_tracker_(work_tracker) {}

  /// Lets the other workers run any of torch's operators here. For the time before the worker
  /// starts. A C++ worker does not call it, since it runs only the functions that it has defined.
  void serve();
  /// Where to keep the tensors. For the time before the worker starts.
  void set_device(c10::Device device) { device_ = device; }

  size_t storages();

 private:
  /// Null if the driver is lost.
  std::shared_ptr<DriverSession> session_of(PeerId driver);
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  DeviceSendQueue& send_queue_;
  WorkTracker& work_tracker_;
  c10::Device device_ = c10::kCPU;

  Mutex mutex_;
  std::map<PeerId, std::shared_ptr<DriverSession>> sessions_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
