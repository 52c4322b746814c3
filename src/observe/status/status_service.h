#pragma once

#include <map>
#include <memory>
#include <set>

#include "base/mutex.h"
#include "cluster/peers.h"
#include "observe/status/status_report.h"

namespace gradwire {

class Backward;
class Barriers;
class RpcClient;
class RpcServer;
class Contexts;
class References;

/// The client and server of status queries. Thread-safe.
class StatusService {
 public:
  struct Sources {
    RpcClient& client;
    RpcServer& server;
    References& references;
    Contexts& contexts;
    Backward& backward;
    Barriers& barriers;
  };

  StatusService(const Environment& env, Peers& peers, const Sources& sources);

  /// Waits until each worker has answered or is lost, or else for `timeout`.
  Status gather(Duration timeout);

  /// This worker's own links. Sends no query.
  std::vector<LinkStatus> links();

 private:
  struct Query {
    Event complete;
    // These two are guarded by StatusService::mutex_.
    std::set<PeerId> awaited;
    std::map<PeerId, StatusReport> reports;
  };

  StatusReport report();
  void on_report(PeerId from, Reader& in);
  void on_lost(PeerId lost);
  void forget(uint64_t number);

  const Environment& env_;
  Peers& peers_;
  const Sources sources_;

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Query>> queries_ GUARDED_BY(mutex_);
  uint64_t next_number_ GUARDED_BY(mutex_) = 1;
};

}  // namespace gradwire
