#include "gil_queue.h"

#include <utility>

#include "gil.h"

namespace gradwire::python {
namespace {

/// A pool that has stopped runs a job at once, which must not nest a drain for every entry.
thread_local bool is_summoning_relief = false;

}  // namespace

void GilQueue::post(RpcServer& server, CallScope scope, Job job) {
  Lock lock(mutex_);
  entries_.push_back({scope, std::move(job)});
  summon_if_needed(server, std::move(lock));
}

void GilQueue::summon_if_needed(RpcServer& server, Lock lock) {
  if (entries_.empty() || std::exchange(summoned_, true)) return;
  lock.unlock();
  server.post({}, [this, &server] { drain(server); });
}

void GilQueue::drain(RpcServer& server) {
  const WithGil gil;
  {
    const std::lock_guard lock(mutex_);
    summoned_ = false;
  }
  while (!is_summoning_relief) {
    Lock lock(mutex_);
    if (entries_.empty()) return;
    const Entry entry = std::move(entries_.front());
    entries_.pop_front();
    is_summoning_relief = true;
    summon_if_needed(server, std::move(lock));
    is_summoning_relief = false;
    const ThreadReset reset = server.reset_thread_afterwards();
    const CallScopeGuard scope(entry.scope);
    entry.job();
  }
}

}  // namespace gradwire::python
