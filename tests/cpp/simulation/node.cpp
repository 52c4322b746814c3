#include "simulation/node.h"

#include <algorithm>
#include <new>
#include <stdexcept>

#include "base/parameter_lock.h"
#include "simulation/link_end.h"

namespace gradwire::simulation {

class Node::SimPlatform final : public Platform {
 public:
  explicit SimPlatform(Node& node) : node_(node) {}

  Scheduler& scheduler() override { return node_; }
  Network& network() override { return node_; }
  void start(std::weak_ptr<void> /*owner*/) override {}
  void stop(Duration /*grace*/) override { node_.stop_pool(); }

 private:
  Node& node_;
};

std::unique_ptr<Platform> Node::platform() {
  return std::make_unique<SimPlatform>(*this);
}

void Node::stall(Duration span) {
  if (std::exchange(stalled_, true)) return;
  world_.after(span, [this] {
    stalled_ = false;
    for (Job& job : std::exchange(deferred_, {})) run_or_defer(std::move(job));
  });
}

void Node::crash(bool silent) {
  cut_ = now() + world_.delay();
  silent_ = silent;
  stop();
}

void Node::reset_connections() {
  for (const auto& end : ends_) end->reset();
}

void Node::at(TimePoint when, Job job) {
  world_.at(when, [this, job = std::move(job)]() mutable { run_or_defer(std::move(job)); });
}

void Node::run_or_defer(Job job) {
  if (stopped_) return;
  stalled_ ? deferred_.push_back(std::move(job)) : job();
  if (fibers_) fibers_->resume();
}

void Node::post(Lane /*lane*/, Job job) {
  jobs_.push_back(std::move(job));
  pool_stopped_ ? run_any_job() : at(now() + world_.delay(), [this] { run_any_job(); });
}

void Node::run_any_job() {
  std::swap(jobs_[world_.below(jobs_.size())], jobs_.back());
  Job job = std::move(jobs_.back());
  jobs_.pop_back();
  if (fibers_) return fibers_->start(std::move(job));
  const bool was_in_pool = std::exchange(in_pool_, true);
  std::exchange(job, nullptr)();
  in_pool_ = was_in_pool;
}

void Node::stop_pool() {
  while (!jobs_.empty()) run_any_job();
  pool_stopped_ = true;
  if (fibers_) fibers_->resume();
}

bool Node::wait(Event& event, TimePoint deadline) {
  if (Fibers::is_inside()) {
    if (deadline != kNever) at(deadline, [] {});
    const ParameterLock::Pause pause;
    Fibers::wait([&] { return event.is_set() || now() >= deadline; });
    return event.is_set();
  }
  const Duration limit =
      std::clamp<Duration>(deadline - now(), Duration(1), std::chrono::minutes(1));
  if (world_.run_until([&] { return event.is_set(); }, limit)) return true;
  if (now() >= deadline) return false;
  throw std::runtime_error("worker " + address() + " waits for ever");
}

void Node::start(PeerId /*self*/, std::string greeting, Listener& listener) {
  greeting_ = std::move(greeting);
  listener_ = &listener;
}

std::shared_ptr<Link> Node::connect(PeerId peer, const std::string& address) {
  const bool exists = peer < nodes_.size() && nodes_[peer].address() == address;
  auto end = exists ? LinkEnd::dial(*this, nodes_[peer]) : LinkEnd::dial_nowhere(*this, peer);
  if (stopped_) end->abandon();
  return end;
}

Blob Node::allocate(size_t size) {
  if (out_of_memory) throw std::bad_alloc();
  return Blob::allocate(size);
}

void Node::stop() {
  if (std::exchange(stopped_, true)) return;
  deferred_.clear();
  for (const auto& end : ends_) end->abandon();
}

}  // namespace gradwire::simulation
