#pragma once

#include <deque>
#include <mutex>

#include "rpc/server.h"

namespace gradwire::python {

/// Runs jobs on pool threads, with the GIL. Thread-safe.
///
/// Given one job each, the pool would take threads that wait for the GIL for slow ones and add
/// more, which then pass it round. Here only one thread waits, ready for the next job, so a job
/// that blocks still holds up no other.
class GilQueue {
 public:
  /// Like RpcServer::post. The queue must live as long as the pool of `server`.
  void post(RpcServer& server, CallScope scope, Job job);

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Entry {
    CallScope scope;
    Job job;
  };

  void summon_if_needed(RpcServer& server, Lock lock);
  void drain(RpcServer& server);

  std::mutex mutex_;  // guards everything below
  std::deque<Entry> entries_;
  bool summoned_ = false;  // a thread is on its way to the GIL
};

}  // namespace gradwire::python
