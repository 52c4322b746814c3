#include "gil_queue.h"

#include <utility>

#include "gil.h"

namespace gradwire::python {
namespace {

/// A pool that has stopped runs a job at once, which must not nest a drain for every entry.
thread_local bool is_requesting_next_drain = false;

}  // namespace

void GilQueue::post(RpcServer& server, CallScope scope, Job job) {
  {
    const MutexLock lock(mutex_);
    entries_.push_back({scope, std::move(job)});
  }
  request_drain(server);
}

void GilQueue::request_drain(RpcServer& server) {
  {
    const MutexLock lock(mutex_);
    if (entries_.empty() || std::exchange(drain_requested_, true)) return;
  }
  server.post({}, [this, &server] { drain(server); });
}

void GilQueue::drain(RpcServer& server) {
  const WithGil gil;
  {
    const MutexLock lock(mutex_);
    drain_requested_ = false;
  }
  while (!is_requesting_next_drain) {
    MutexLock lock(mutex_);
    if (entries_.empty()) return;
    const Entry entry = std::move(entries_.front());
    entries_.pop_front();
    lock.unlock();
    is_requesting_next_drain = true;
    request_drain(server);  // in case this job blocks
    is_requesting_next_drain = false;
    const ThreadReset reset = server.reset_thread_afterwards();
    const CallScopeGuard scope(entry.scope);
    entry.job();
  }
}

}  // namespace gradwire::python
