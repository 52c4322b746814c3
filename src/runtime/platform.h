#pragma once

#include <memory>

#include "base/embedder.h"
#include "base/scheduler.h"
#include "transport/link.h"

namespace gradwire {

class Key;
struct Options;
struct ListenAddress;

/// The threads, the clock and the network that one worker runs on. Tests pass a simulated one.
class Platform {
 public:
  virtual ~Platform() = default;

  virtual Scheduler& scheduler() = 0;
  virtual Network& network() = 0;
  /// Closes the network to other hosts, before it starts.
  virtual void keep_to_loopback() {}

  /// `owner` owns this platform, and must be kept alive by any job that outlasts `stop`.
  virtual void start(std::weak_ptr<void> owner) = 0;
  /// Called after the network has stopped. Leaves behind the jobs that outlast `grace`, unless that
  /// is zero.
  virtual void stop(Duration grace) = 0;
};

/// Real threads and sockets, listening at `address`.
std::unique_ptr<Platform> make_real_platform(const Options& options, const ListenAddress& address,
                                             const Key& key, Embedder& embedder);

}  // namespace gradwire
