#pragma once

#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/ucx/progress_engine.h"

namespace gradwire::ucx {

/// The UCP workers of one fabric, and the choice of which serves each peer. For the thread of
/// `loop` only, which must run no job after the pool's end.
///
/// In UCX's shared memory, all senders to a UCP worker write to one queue, and one that is stopped
/// or killed between taking a slot and filling it blocks the rest. So each peer on this machine
/// gets an engine of its own. Networks have no such flaw, and the other peers use a common one.
class WorkerPool {
 public:
  /// Throws Error, with what UCX had to say.
  WorkerPool(const std::string& host, EventLoop& loop);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  const UcpContext& context() const { return context_; }
  /// These are as Fabric's.
  std::vector<std::string> warnings() const;
  const std::string& machine() const { return machine_; }
  void expect(PeerId peer, const std::string& machine, const Fabric::Addressed& addressed);
  void connect(PeerId peer, const std::string& address, const Fabric::Done& failed);
  void disconnect(PeerId peer);

  ProgressEngine& engine_for(PeerId peer);

 private:
  void drop_oldest_unreached();

  EventLoop& loop_;
  const UcpContext context_;
  ProgressEngine common_{context_, loop_};
  const std::string machine_;
  std::unordered_map<PeerId, std::unique_ptr<ProgressEngine>> local_engines_;
  std::unordered_map<PeerId, std::string> refused_;  // why these local peers got no engine
  std::list<std::unique_ptr<ProgressEngine>> closing_;
  std::list<std::unique_ptr<ProgressEngine>> unreached_;  // the oldest first
};

}  // namespace gradwire::ucx
