#pragma once

#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "base/scheduler.h"
#include "os/descriptor.h"

namespace gradwire {

/// The threads that read and write the stripes of all of a worker's links, and their epoll set.
/// It opens and starts nothing before the first stripe. Thread-safe.
class StripePool {
 public:
  struct Settings {
    /// In each direction. Zero turns striping off.
    size_t stripes_per_link;
    size_t threads;

    static Settings for_cores(size_t cores);
  };

  /// What to wait for, besides the end of the connection.
  enum class Interest : uint8_t { kNothing, kInput, kRoom, kInputOrRoom };

  explicit StripePool(Settings settings) : settings_(settings) {}
  StripePool(const StripePool&) = delete;
  StripePool& operator=(const StripePool&) = delete;
  ~StripePool() { stop(); }

  size_t stripes_per_link() const { return settings_.stripes_per_link; }
  size_t size();

  /// Readies a thread for one more stripe. False if the process cannot spare what that takes.
  bool prepare();

  /// `handler` runs once after each `arm`, perhaps on several threads at once, and perhaps without
  /// cause. It may still run after `remove`, which must come before the socket closes.
  /// False as for `prepare`.
  bool add(int socket, Job handler);
  void arm(int socket, Interest interest);
  void remove(int socket);

  /// Waits for the handlers that run. No `prepare` or `add` may follow.
  void stop();

 private:
  void open() REQUIRES(mutex_);
  void run();

  const Settings settings_;
  // Set before the first thread starts.
  Descriptor epoll_;
  Descriptor stop_signal_;

  Mutex mutex_;
  std::unordered_map<int, std::shared_ptr<const Job>> handlers_ GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
