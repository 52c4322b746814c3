#ifdef GRADWIRE_UCX

#include "transport/ucx/worker_pool.h"

#include <exception>
#include <fstream>
#include <utility>

#include "transport/ucx/reserved_fds.h"

namespace gradwire::ucx {
namespace {

/// How long UCX may take to close its connections.
constexpr Duration kTimeToClose = std::chrono::seconds(1);
/// Bounds what peers that come and go during set-up can cost.
constexpr size_t kMaxUnreached = 8;

/// UCX tells machines apart by the same id. Those without one count as a single machine, which
/// costs UCP workers but is safe.
std::string this_machine() {
  std::string id;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), id);
  return id.empty() ? "unknown" : id;
}

}  // namespace

WorkerPool::WorkerPool(const std::string& host, EventLoop& loop)
    : loop_(loop),
      context_(host),
      machine_(common_.worker().has_local_transport() ? this_machine() : "") {}

WorkerPool::~WorkerPool() {
  const TimePoint deadline = Clock::now() + kTimeToClose;
  common_.close(deadline);
  while (!local_engines_.empty()) disconnect(local_engines_.begin()->first);
  for (const auto& engine : closing_) engine->close(deadline);
  while (!unreached_.empty()) drop_oldest_unreached();
}

std::vector<std::string> WorkerPool::warnings() const {
  std::vector<std::string> all = context_.warnings();
  all.insert(all.end(), common_.worker().warnings().begin(), common_.worker().warnings().end());
  return all;
}

void WorkerPool::expect(PeerId peer, const std::string& machine,
                        const Fabric::Addressed& addressed) {
  if (!machine.empty() && machine == machine_ && !local_engines_.contains(peer)) {
    try {
      local_engines_.emplace(peer, std::make_unique<ProgressEngine>(context_, loop_));
    } catch (const std::exception& error) {
      return addressed("", refused_[peer] = error.what());
    }
  }
  addressed(engine_for(peer).worker().address(), "");
}

void WorkerPool::connect(PeerId peer, const std::string& address, const Fabric::Done& failed) {
  const auto refusal = refused_.find(peer);
  if (refusal != refused_.end()) return failed(refusal->second);
  engine_for(peer).connect(peer, address, failed);
}

void WorkerPool::disconnect(PeerId peer) {
  refused_.erase(peer);
  const bool reached = engine_for(peer).disconnect(peer);
  const auto own = local_engines_.extract(peer);
  if (!own) return;
  if (reached) {
    const auto place = closing_.insert(closing_.end(), std::move(own.mapped()));
    loop_.at(Clock::now() + kTimeToClose, [this, place] { closing_.erase(place); });
    return;
  }
  // Keeping it is safer than placeholders, which another thread can beat to a number.
  unreached_.push_back(std::move(own.mapped()));
  if (unreached_.size() > kMaxUnreached) drop_oldest_unreached();
}

void WorkerPool::drop_oldest_unreached() {
  close_and_reserve_fds([this] { unreached_.pop_front(); });
}

ProgressEngine& WorkerPool::engine_for(PeerId peer) {
  const auto own = local_engines_.find(peer);
  return own != local_engines_.end() ? *own->second : common_;
}

}  // namespace gradwire::ucx

#endif
