#pragma once

#include <map>
#include <memory>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"
#include "rpc/message_codec.h"

namespace gradwire {

class DriverSession;

/// The owner's side of remote tensors: a session for each driver, until that is lost. Thread-safe.
class TensorServer {
 public:
  TensorServer(const Environment& env, Peers& peers, const MessageCodec& codec,
               WorkTracker& work_tracker)
      : env_(env), peers_(peers), codec_(codec), work_tracker_(work_tracker) {}

  /// Lets the other workers run any of torch's operators here. For the time before the worker
  /// starts. A C++ worker does not call it, since it runs only the functions that it has defined.
  void serve();

  size_t storages();

 private:
  /// Null if the driver is lost.
  std::shared_ptr<DriverSession> session_of(PeerId driver);
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  WorkTracker& work_tracker_;

  Mutex mutex_;
  std::map<PeerId, std::shared_ptr<DriverSession>> sessions_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
