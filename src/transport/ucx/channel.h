#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/event.h"
#include "base/mutex.h"
#include "transport/link.h"
#include "transport/ucx/incoming_transfer.h"

namespace gradwire::ucx {

/// The state that is common to all the channels of one worker.
struct ChannelContext {
  Network& network;
  Fabric& fabric;
  /// Null in a worker that has no devices.
  AllocateOnDevice allocate_on_device = nullptr;
  /// Tells the user of a fallback, once for each `cause`.
  std::function<void(const std::string& cause, const std::string& message)> note_fallback = nullptr;
  PeerId self = 0;
  Network::Listener* listener = nullptr;
  /// Once it is set, no channel begins to set up.
  std::atomic<bool> stopping = false;
};

/// The UCX connection to one peer, common to all the links to that peer. It is up once a probe has
/// crossed each way; until then, and after a failure, frames take the link. Thread-safe.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  Channel(const ChannelContext& context, PeerId peer) : context_(context), peer_(peer) {}

  void add_link(std::shared_ptr<Link> link);
  /// Whether any remain.
  bool remove_link(const Link& link);
  /// No frame that came by UCX is delivered afterwards.
  void end();

  /// For the dialer, which knows from the address whether the peer has UCX.
  void open(bool peer_has_ucx);
  /// If setting up has begun, waits until it has succeeded or failed.
  void await_set_up(TimePoint deadline);

  /// As Link::send and Network::Listener::on_frame.
  void send(const std::shared_ptr<Link>& link, FrameView frame);
  void on_frame(Frame frame);

  /// Gives up when nothing has moved for more than `timeout` ticks, unless that is zero.
  void tick(int64_t timeout);

  bool is_up() const { return up_; }
  uint64_t bytes_received() const { return bytes_received_; }

 private:
  // Setting up and ending, in channel.cpp.
  bool has_sent_hello();
  void send_hello() REQUIRES(mutex_);
  void on_hello(const Hello& theirs);
  void on_offer(const Offer& theirs);
  void send_control(const Message& message) REQUIRES(mutex_);
  void note_set_up_step(bool Channel::*step);
  void fail(const std::string& reason, bool notify_peer = true);
  void close_links(const std::string& reason) REQUIRES(mutex_);
  void warn_of_fallback();
  Fabric::Done track(std::function<void()> succeeded) REQUIRES(mutex_);

  // Moving frames, in channel_transfers.cpp.
  Announce plan(const Link& link, FrameView frame) const;
  bool admit(Announce& announce);
  void send_parts(const std::shared_ptr<Link>& link, FrameView frame, const Announce& announce);
  bool reaches(DeviceId device) const;
  void on_announce(Announce announce);
  void receive(const std::shared_ptr<IncomingTransfer>& incoming);
  Blob allocate(const Part& part) const;
  std::optional<Frame> advance(uint64_t transfer,
                               const std::function<void(IncomingTransfer&)>& note);
  void on_piece(uint64_t transfer, size_t size);

  const ChannelContext& context_;
  const PeerId peer_;
  std::atomic<bool> up_ = false;
  std::atomic<uint64_t> bytes_received_ = 0;
  Event set_up_over_;

  Mutex delivery_mutex_;             // held while the listener has a frame; taken before `mutex_`
  std::atomic<bool> ended_ = false;  // set under `delivery_mutex_`

  Mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_ GUARDED_BY(mutex_);
  bool hello_sent_ GUARDED_BY(mutex_) = false;
  bool expecting_ GUARDED_BY(mutex_) = false;  // the fabric knows of the peer
  bool connected_ GUARDED_BY(mutex_) = false;
  bool probe_arrived_ GUARDED_BY(mutex_) = false;
  bool peer_ready_ GUARDED_BY(mutex_) = false;
  std::optional<std::string> failure_ GUARDED_BY(mutex_);
  bool fell_back_ GUARDED_BY(mutex_) =
      false;  // a large blob has taken the link, and the user has not been told
  uint64_t next_number_ GUARDED_BY(mutex_) = 1;
  size_t outgoing_count_ GUARDED_BY(mutex_) = 0;
  std::unordered_map<uint64_t, std::shared_ptr<IncomingTransfer>> incoming_ GUARDED_BY(mutex_);
  size_t operations_ GUARDED_BY(mutex_) = 0;  // that the fabric has not finished
  int64_t stalled_ticks_ GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::ucx
