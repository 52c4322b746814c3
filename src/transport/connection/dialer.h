#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/connection/address.h"
#include "transport/connection/handshake.h"

namespace gradwire {

/// A series of attempts to connect to one worker, until one succeeds or shows that none will. For
/// the I/O thread only. Destroying it abandons them.
class Dialer {
 public:
  struct Settings {
    /// Its `host` is not empty.
    SocketNetworkAddress address;
    /// kLocal tries the Unix socket first.
    Medium medium;
    /// Until somebody ends it at this timeout, it goes on through outages. Zero for no timeout.
    Duration longest_outage;
    /// Whether the worker has been reached before, so that a connection that breaks says little.
    bool is_known;
    Duration delay = {};
  };
  using Begin = std::function<std::unique_ptr<Handshake>(Descriptor, Medium, Handshake::Callbacks)>;

  /// Exactly one callback runs, later, and may destroy the dialer.
  Dialer(EventLoop& loop, Settings settings, Begin begin, Handshake::Callbacks callbacks);
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;

  /// Names the address that does not answer. Empty if there has been no sign of that.
  const std::string& obstacle() const { return obstacle_; }

 private:
  void dial();
  void dial_after(Duration pause);
  void note_failure(const std::string& reason);
  void try_other_host();
  std::string describe(std::string_view reason) const;
  void after(Duration pause, Job job);

  EventLoop& loop_;
  Settings settings_;
  const Begin begin_;
  const Handshake::Callbacks callbacks_;
  /// The first is the one to dial.
  std::vector<std::string> hosts_;
  int attempts_ = 0;
  int broken_attempts_ = 0;
  std::string obstacle_;
  std::unique_ptr<Handshake> handshake_;
  /// The timers of an attempt run only while this is the same.
  std::shared_ptr<bool> attempt_ = std::make_shared<bool>();
};

}  // namespace gradwire
