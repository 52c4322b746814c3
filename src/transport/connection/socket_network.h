#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/spinner.h"
#include "transport/connection/acceptor.h"
#include "transport/connection/dialer.h"
#include "transport/shm/doorbell_poller.h"
#include "transport/stream/stream_link.h"
#include "transport/tcp/resumable_stream.h"

namespace gradwire {

/// The Network of real processes: shared memory to peers that can reach this worker's Unix socket,
/// else TCP. A link over TCP outlives a connection that breaks: its dialer makes a new one, while
/// its acceptor probes the dialer. Either gives up once the other has stopped listening.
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
    /// See Address.
    std::string second_host = {};
    StripePool::Settings stripes =
        StripePool::Settings::for_cores(std::thread::hardware_concurrency());
    /// How often idle memory is freed, and stripes are checked.
    Duration tick_interval = std::chrono::seconds(1);
  };
  using Address = SocketNetworkAddress;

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
    Side side;
    /// As in Hello.
    std::string id;
    uint64_t connection = 0;
    /// The peer's.
    Address address = {};
    std::unique_ptr<Dialer> dialer = nullptr;
    /// Only over TCP, once the link is up.
    std::shared_ptr<ResumableStream> stream = nullptr;
    /// Why the last connection broke. Empty while it works.
    std::string break_reason = {};
    /// For outgoing stripes, by their ids. They are given up at `stripe_deadline`.
    std::map<uint64_t, std::unique_ptr<Dialer>> stripe_dialers = {};
    TimePoint stripe_deadline = {};
    uint64_t stripes_dialed = 0;
  };

  void deliver(StreamLink& link, Frame frame) override;
  void remove(StreamLink& link, const std::string& reason) override;
  void dial_stripes(StreamLink& link, size_t count) override;

  std::shared_ptr<StreamLink> make_link(PeerId peer);
  void listen(Descriptor socket, Medium medium);
  void accept(const Hello& hello, std::shared_ptr<Stream> stream);
  std::string refusal_of(const Hello& hello);
  Entry* find(const Hello& hello);
  void dial(Entry& entry, Hello::Purpose purpose, Duration delay = {});
  void finish_dialing(Entry& entry, Hello::Purpose purpose, const Hello& theirs,
                      std::shared_ptr<Stream> stream);
  Dialer::Settings dialer_settings(const Entry& entry) const;
  Dialer::Begin begin_for(const Entry& entry, Hello::Purpose purpose,
                          std::function<uint64_t()> number);
  void dial_stripe(Entry& entry);
  bool has_room_for_stripe(bool is_first);
  Hello make_hello(Medium medium, std::string token) const;
  std::unique_ptr<Handshake> begin_handshake(Descriptor socket, Side side, Hello hello,
                                             Handshake::Callbacks callbacks);
  void attach(Entry& entry, std::shared_ptr<Stream> stream);
  ResumableStream::Callbacks callbacks_for(const std::shared_ptr<StreamLink>& link);
  void heal(Entry& entry, const std::string& reason);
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
  StripePool stripe_pool_{settings_.stripes};

  // The I/O thread's.
  Descriptor tcp_listener_;
  Descriptor local_listener_;
  std::list<Acceptor> acceptors_;
  std::unordered_map<StreamLink*, Entry> links_;

  EventLoop loop_;
};

}  // namespace gradwire
