#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "base/mutex.h"
#include "base/spinner.h"
#include "os/descriptor.h"
#include "os/event_loop.h"

namespace gradwire {

/// The poller of a worker's TCP links: an epoll set of their sockets. A spinning thread checks all
/// of them with one system call, and the I/O thread sleeps meanwhile.
class SocketSet final : public Poller {
 public:
  SocketSet();

  /// These four are for the I/O thread.
  void start(EventLoop& loop);
  void stop();
  /// `read` runs whenever `socket` is readable, on any thread and on several at once. It may still
  /// run after `remove`, which must come before the socket closes.
  void add(int socket, Job read);
  void remove(int socket);

  void begin_polling() override;
  void end_polling() override;
  /// Reads one socket only, since what that brings may be work for this very thread.
  bool poll() override { return muted_.load(std::memory_order_relaxed) && read_ready(1); }

 private:
  void watch();
  bool read_ready(int most);
  void set_muted(bool muted) REQUIRES(mutex_);

  const Descriptor sockets_;
  /// What the I/O thread watches. It holds only `sockets_`, and ignores that while muted.
  const Descriptor gate_;
  std::optional<EventLoop::Watch> watch_;  // the I/O thread's

  std::atomic<int> pollers_ = 0;
  /// Polling costs system calls, so a worker that hears only from its own host soon stops it.
  std::atomic<int> spins_left_ = 0;

  Mutex mutex_;  // also orders the changes of `muted_`
  std::unordered_map<int, std::shared_ptr<const Job>> readers_ GUARDED_BY(mutex_);
  std::atomic<bool> muted_ = false;
};

}  // namespace gradwire
