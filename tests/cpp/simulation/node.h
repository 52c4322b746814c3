#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/platform.h"
#include "simulation/fibers.h"
#include "simulation/world.h"

namespace gradwire::simulation {

class Node;
class LinkEnd;
using Nodes = std::deque<Node>;

/// A simulated computer, with the threads and the network of one worker. It promises no more than
/// Scheduler and Link do: pool jobs run in any order, and frames with blobs get overtaken.
class Node final : public Scheduler, public Network {
 public:
  /// It must be `nodes[id]`.
  Node(World& world, Nodes& nodes, PeerId id) : world_(world), nodes_(nodes), id_(id) {}

  /// For Runtime::create. This node must outlive it.
  std::unique_ptr<Platform> platform();

  /// From now on pool jobs may wait, at the cost of a thread each.
  void let_jobs_block() { fibers_.emplace(); }

  /// How many workers it has had a link to.
  size_t peers_linked() const { return linked_.size(); }
  /// Since the last call.
  size_t take_frames_sent() { return std::exchange(frames_sent_, 0); }

  /// Runs nothing for a while, like a stopped process.
  void stall(Duration span);
  /// Loses some of what it has sent, and sends no more. A silent crash closes no connection.
  /// The worker must be stopped next.
  void crash(bool silent);

  /// Resets the connections of all its links.
  void reset_connections();
  /// Whether the links that it dials carry bytes over connections that can be reset.
  bool has_resets = false;

  /// Valid once the worker has started.
  Listener& listener() { return *listener_; }
  /// Sees each frame just before the listener does.
  std::function<void(PeerId from, const Frame&)> tap;
  /// Makes `allocate` throw.
  bool out_of_memory = false;

  TimePoint now() override { return world_.now(); }
  void at(TimePoint when, Job job) override;
  void post(Lane lane, Job job) override;
  /// Outside a job that may block, it runs the world meanwhile, so such waits end in the reverse
  /// order of their beginnings.
  bool wait(Event& event, TimePoint deadline) override;
  bool is_pool_thread() override { return fibers_ ? Fibers::is_inside() : in_pool_; }

  std::string address() const override { return std::to_string(id_); }
  void start(PeerId self, std::string greeting, Listener& listener) override;
  std::shared_ptr<Link> connect(PeerId peer, const std::string& address) override;
  Blob allocate(size_t size) override;
  void stop() override;

 private:
  friend class LinkEnd;
  class SimPlatform;

  void run_or_defer(Job job);
  void run_any_job();
  void stop_pool();

  World& world_;
  Nodes& nodes_;
  const PeerId id_;
  std::string greeting_;
  Listener* listener_ = nullptr;
  std::vector<std::shared_ptr<LinkEnd>> ends_;
  std::set<PeerId> linked_;
  size_t frames_sent_ = 0;
  std::optional<Fibers> fibers_;
  std::vector<Job> jobs_;
  std::vector<Job> deferred_;
  /// What it has sent is lost unless it arrives by then.
  TimePoint cut_ = kNever;
  bool silent_ = false;
  bool stalled_ = false;
  bool stopped_ = false;
  bool pool_stopped_ = false;
  bool in_pool_ = false;
};

}  // namespace gradwire::simulation
