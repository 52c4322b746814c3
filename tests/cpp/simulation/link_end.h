#pragma once

#include <memory>
#include <string>

#include "simulation/node.h"
#include "simulation/resuming_end.h"

namespace gradwire::simulation {

/// One end of an in-memory link. Its node keeps it for good.
class LinkEnd final : public Link {
 public:
  LinkEnd(Node& node, PeerId peer) : node_(node), peer_(peer) {}

  /// Returns the dialer's end.
  static std::shared_ptr<LinkEnd> dial(Node& dialer, Node& acceptor);
  static std::shared_ptr<LinkEnd> dial_nowhere(Node& dialer, PeerId peer);

  void send(FrameView frame) override;
  void close(std::string reason) override;
  uint64_t bytes_received() const override { return bytes_received_; }
  std::string_view kind() const override { return "simulated"; }

  /// Its node has stopped.
  void abandon();
  /// Breaks the link's connection. Each end goes on over a new one a little later, if it can.
  void reset();

 private:
  TimePoint arrival(bool ordered);
  /// Runs `job` on the other node, unless a crash of this one loses it.
  void deliver(bool ordered, Job job);
  void close_other_end();
  void use_connection(const std::shared_ptr<Connection>& connection, int side);
  void read();
  void receive(Frame frame);

  Node& node_;
  const PeerId peer_;
  LinkEnd* other_ = nullptr;
  /// When the last thing that may not be overtaken arrives.
  TimePoint ordered_until_;
  uint64_t bytes_received_ = 0;
  bool open_ = false;
  bool closing_ = false;
  /// Both are null unless the link's connections can be reset.
  std::shared_ptr<Connection> connection_;
  std::unique_ptr<ResumingEnd> resuming_;
};

}  // namespace gradwire::simulation
