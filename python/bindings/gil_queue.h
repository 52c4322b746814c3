#pragma once

#include <deque>

#include "base/mutex.h"
#include "rpc/server.h"

namespace gradwire::python {

/// A queue of jobs that run on pool threads, with the GIL. Thread-safe.
///
/// Given one job each, the pool would take threads that wait for the GIL for slow ones and add
/// more, which then pass it round. Here only one thread waits, ready for the next job, so a job
/// that blocks still holds up no other.
class GilQueue {
 public:
  /// Like RpcServer::post. The queue must live as long as the pool of `server`.
  void post(RpcServer& server, CallScope scope, Job job);

 private:
  struct Entry {
    CallScope scope;
    Job job;
  };

  /// Posts a `drain` to the pool, unless the queue is empty or one has yet to get the GIL.
  void request_drain(RpcServer& server);
  void drain(RpcServer& server);

  Mutex mutex_;
  std::deque<Entry> entries_ GUARDED_BY(mutex_);
  bool drain_requested_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire::python
