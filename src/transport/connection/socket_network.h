#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/spinner.h"
#include "transport/connection/acceptor.h"
#include "transport/shm/doorbell_poller.h"
#include "transport/stream/stream_link.h"

namespace gradwire {

/// The Network of real processes: shared memory to peers that can reach this worker's Unix socket,
/// else TCP.
class SocketNetwork final : public Network, public Poller, private StreamLink::Owner {
 public:
  struct Settings {
    /// The numeric address to listen on and to advertise. Empty for the master's host.
    std::string host;
    bool shared_memory = true;
    bool encrypt = true;
    Duration handshake_timeout = std::chrono::seconds(30);
    /// What to dial for a peer on the master's host.
    std::string master = {};
    /// The failure detector closes a link that is silent for so long. Zero if it never does.
    Duration longest_outage = {};
  };
  struct Address {
    std::string host;
    uint16_t port = 0;
    std::string token;
    bool shared_memory = false;

    std::string encode() const;
    static Address decode(std::string_view bytes);
  };

  SocketNetwork(Settings settings, const Key& key);
  ~SocketNetwork() override;

  std::string address() const override;
  void start(PeerId self, std::string greeting, Listener& listener) override;
  std::shared_ptr<Link> connect(PeerId peer, const std::string& address) override;
  Blob allocate(size_t size) override { return pages_->allocate(size); }
  void stop() override;

  void begin_polling() override;
  void end_polling() override;
  bool poll() override;

  EventLoop& loop() { return loop_; }
  /// Takes no connections from other hosts. Call it before `start`.
  void keep_to_loopback();

 private:
  struct Entry {
    std::shared_ptr<StreamLink> link;
    std::unique_ptr<Handshake> dialing = nullptr;
    /// Names the address that does not answer, until the link is up.
    std::string dial_error = {};
  };

  void deliver(StreamLink& link, Frame frame) override;
  void remove(StreamLink& link, const std::string& reason) override;

  void listen(Descriptor socket, Medium medium);
  void dial(const std::shared_ptr<StreamLink>& link, const Address& address, Medium medium);
  std::unique_ptr<Handshake> begin_handshake(Descriptor socket, Side side, Medium medium,
                                             const std::string& token,
                                             Handshake::Callbacks callbacks);
  void attach(const std::shared_ptr<StreamLink>& link, std::shared_ptr<Stream> stream);
  void clean_up();

  const Settings settings_;
  const TlsContext tls_;
  const std::shared_ptr<PagePool> pages_ = std::make_shared<PagePool>();
  Address address_;
  std::optional<DoorbellPoller> doorbell_poller_;  // empty if shared memory is off or unavailable

  // Set by `start`.
  PeerId self_ = 0;
  std::string greeting_;
  Listener* listener_ = nullptr;

  std::atomic<bool> stopped_ = false;
  std::atomic<int> delivering_ = 0;

  SocketSet sockets_;

  // The I/O thread's.
  Descriptor tcp_listener_;
  Descriptor local_listener_;
  std::list<Acceptor> acceptors_;
  std::unordered_map<StreamLink*, Entry> links_;

  EventLoop loop_;
};

}  // namespace gradwire
