#pragma once

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "support/checks.h"
#include "transport/connection/socket_network.h"
#include "transport/ucx/network.h"

namespace gradwire::test {

/// Bytes that differ from place to place, and from seed to seed.
inline std::string pattern(size_t size, size_t seed = 0) {
  constexpr size_t kPeriod = 251;
  std::string bytes;
  for (size_t i = 0; i < kPeriod; ++i) bytes += static_cast<char>((seed + i) % kPeriod);
  while (bytes.size() < size) bytes += bytes;
  bytes.resize(size);
  return bytes;
}

inline void send(Link& link, std::string_view head,
                 const std::vector<std::string_view>& blobs = {}) {
  link.send({head, blobs});
}

/// Sets UCX_TLS while it lives. No worker may start or stop meanwhile on another thread.
struct UcxTransports {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  explicit UcxTransports(const char* names) { setenv("UCX_TLS", names, 1); }
  ~UcxTransports() { unsetenv("UCX_TLS"); }
  // NOLINTEND(concurrency-mt-unsafe)
  UcxTransports(const UcxTransports&) = delete;
  UcxTransports& operator=(const UcxTransports&) = delete;
};

inline bool ucx_comes_up(const Link& link) {
  return eventually([&] { return link.kind().ends_with("+ucx"); });
}

/// One worker's network, on loopback, with a listener that records its events.
class Endpoint final : public Network::Listener {
 public:
  /// `kind` is "shm", "tcp" or "tls", and the last two may end in "+stripes". With a `fabric`, that
  /// network is wrapped in UCX.
  Endpoint(PeerId self, std::string_view kind, std::unique_ptr<ucx::Fabric> fabric = nullptr,
           ucx::UcxNetwork::Settings settings = {.timeout = kWaitLimit})
      : sockets_(settings_for(kind), Key("a key for the link tests", "")),
        network(wrap(std::move(fabric), std::move(settings))) {
    network.start(self, "greeting", *this);
  }

  Frame next() {
    MutexLock lock(mutex_);
    if (!arrived_.wait_for(lock, kWaitLimit, [&]() REQUIRES(mutex_) { return !frames_.empty(); })) {
      throw std::runtime_error("no frame came");
    }
    Frame frame = std::move(frames_.front());
    frames_.pop_front();
    return frame;
  }

  bool has_frames() {
    const MutexLock lock(mutex_);
    return !frames_.empty();
  }

  std::vector<std::string> warnings() {
    const MutexLock lock(mutex_);
    return warnings_;
  }

  /// A frame with the head "pause" stops this side's reading until `resume` is set.
  Event paused;
  Event resume;
  std::shared_ptr<Link> accepted;  // set before `linked` and the first frame
  Event linked;
  std::string close_reason;  // set before `closed`
  Event closed;
  /// A peer whose links are refused.
  std::atomic<PeerId> refused = kMaxPeers;

 private:
  static SocketNetwork::Settings settings_for(std::string_view kind) {
    SocketNetwork::Settings settings{"127.0.0.1", kind == "shm", kind.starts_with("tls")};
    settings.stripes = {0, 0};
    if (kind.ends_with("+stripes")) {
      settings.stripes = {4, 4};
      settings.tick_interval = kWaitLimit;  // so that no stripe times out on a slow machine
    }
    return settings;
  }

  Network& wrap(std::unique_ptr<ucx::Fabric> fabric, ucx::UcxNetwork::Settings settings) {
    if (!fabric) return sockets_;
    settings.warn = [this](const std::string& message) {
      const MutexLock lock(mutex_);
      warnings_.push_back(message);
    };
    return ucx_.emplace(sockets_, std::move(fabric), std::move(settings));
  }

  bool on_accept(PeerId peer, std::string_view greeting, std::shared_ptr<Link> link) override {
    if (peer == refused) return false;
    accepted = std::move(link);
    linked.set();
    return greeting == "greeting";
  }

  void on_frame(PeerId /*peer*/, Frame frame) override {
    if (frame.head == "bad") throw ProtocolError("a bad frame");
    if (frame.head == "pause") {
      paused.set();
      EXPECT_TRUE(happens(resume));
      return;
    }
    const MutexLock lock(mutex_);
    frames_.push_back(std::move(frame));
    arrived_.notify_all();
  }

  void on_closed(PeerId /*peer*/, const Link& link, const std::string& reason) override {
    EXPECT_TRUE(closed_links_.insert(&link).second);
    if (!closed.is_set()) close_reason = reason;
    closed.set();
  }

  std::set<const Link*> closed_links_;  // the I/O thread's

  Mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Frame> frames_ GUARDED_BY(mutex_);
  std::vector<std::string> warnings_ GUARDED_BY(mutex_);

  SocketNetwork sockets_;  // these two come last, so that they stop first
  std::optional<ucx::UcxNetwork> ucx_;

 public:
  Network& network;
};

}  // namespace gradwire::test
