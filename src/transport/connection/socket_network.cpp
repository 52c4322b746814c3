#include "transport/connection/socket_network.h"

#include <thread>

#include "base/text.h"
#include "os/socket.h"
#include "transport/stream/linger.h"

namespace gradwire {
namespace {

constexpr Duration kProbeInterval = std::chrono::milliseconds(250);

}  // namespace

SocketNetwork::SocketNetwork(Settings settings, const Key& key)
    : settings_(std::move(settings)), tls_(key), tcp_listener_(listen_tcp(settings_.host, 0)) {
  address_ = {settings_.host, port_of(tcp_listener_), random_bytes(16), false,
              settings_.second_host};
  set_retransmit_limits(tcp_listener_, settings_.longest_outage);
  if (!settings_.shared_memory) return;
  try {
    doorbell_poller_.emplace();
    local_listener_ = listen_local(address_.local_name());
    address_.shared_memory = true;
  } catch (const IoError&) {
    doorbell_poller_.reset();  // TCP serves this host as well
  }
}

SocketNetwork::~SocketNetwork() {
  stop();
}

std::string SocketNetwork::address() const {
  return address_.encode();
}

void SocketNetwork::keep_to_loopback() {
  accept_only_loopback(tcp_listener_.get());
}

void SocketNetwork::start(PeerId self, std::string greeting, Listener& listener) {
  self_ = self;
  greeting_ = std::move(greeting);
  listener_ = &listener;
  loop_.post([this] {
    sockets_.start(loop_);
    listen(std::move(tcp_listener_), Medium::kTcp);
    if (doorbell_poller_) {
      listen(std::move(local_listener_), Medium::kLocal);
      doorbell_poller_->start(loop_);
    }
    clean_up();
  });
}

void SocketNetwork::stop() {
  if (stopped_.exchange(true)) return;
  loop_.stop([this] {
    acceptors_.clear();
    tcp_listener_ = {};
    local_listener_ = {};
    if (doorbell_poller_) doorbell_poller_->stop();
    sockets_.stop();
    for (auto& [link, entry] : links_) link->detach();
    links_.clear();
  });
  stripe_pool_.stop();
  while (delivering_ != 0) std::this_thread::yield();
  pages_->close();
}

std::shared_ptr<StreamLink> SocketNetwork::make_link(PeerId peer) {
  return std::make_shared<StreamLink>(peer, static_cast<Owner&>(*this), loop_, sockets_, *pages_,
                                      stripe_pool_);
}

void SocketNetwork::listen(Descriptor socket, Medium medium) {
  const auto begin = [this, medium](Descriptor accepted, Handshake::Callbacks callbacks) {
    callbacks.refusal = [this](const Hello& theirs) { return refusal_of(theirs); };
    return begin_handshake(std::move(accepted), Side::kAcceptor, make_hello(medium, address_.token),
                           std::move(callbacks));
  };
  acceptors_.emplace_back(loop_, std::move(socket), begin,
                          std::bind_front(&SocketNetwork::accept, this));
}

std::string SocketNetwork::refusal_of(const Hello& hello) {
  if (hello.purpose == Hello::Purpose::kOpen) return "";
  Entry* known = find(hello);
  if (known == nullptr) return listener_->why_refused(hello.sender);
  if (hello.purpose != Hello::Purpose::kStripe) return "";
  const bool has_room = has_room_for_stripe(known->link->stripe_receiver().size() == 0);
  return known->stream && has_room ? "" : "it takes no more stripes";
}

SocketNetwork::Entry* SocketNetwork::find(const Hello& hello) {
  const Side side = hello.purpose == Hello::Purpose::kProbe ? Side::kDialer : Side::kAcceptor;
  for (auto& [link, entry] : links_) {
    if (link->peer() == hello.sender && entry.id == hello.link &&
        (entry.side == side || hello.purpose == Hello::Purpose::kStripe)) {
      return &entry;
    }
  }
  return nullptr;
}

/// A dialer whose first handshake broke at its end opens a link again that is known here.
void SocketNetwork::accept(const Hello& hello, std::shared_ptr<Stream> stream) {
  if (Entry* known = find(hello)) {
    if (!known->stream) return;
    if (hello.purpose == Hello::Purpose::kStripe) {
      if (!refusal_of(hello).empty()) return;
      known->link->stripe_receiver().add(hello.connection, std::move(stream));
    } else if (hello.purpose == Hello::Purpose::kProbe) {
      if (hello.connection == known->connection) heal(*known, "its connection broke");
    } else if (hello.connection > known->connection) {
      known->connection = hello.connection;
      attach(*known, std::move(stream));
    }
    return;
  }
  if (hello.purpose != Hello::Purpose::kOpen) return;
  const auto link = make_link(hello.sender);
  Entry entry{link, Side::kAcceptor, hello.link, hello.connection};
  try {
    entry.address = Address::decode(hello.address);
  } catch (const ProtocolError&) {
    return;
  }
  if (listener_->on_accept(hello.sender, hello.greeting, link)) {
    return attach(links_.emplace(link.get(), std::move(entry)).first->second, std::move(stream));
  }
  if (!stream->rings_doorbell()) {
    stream = std::make_shared<ResumableStream>(std::move(stream), callbacks_for(link));
  }
  FrameWriter refusal;
  refusal.close(listener_->why_refused(hello.sender));
  drain_and_close(loop_, std::move(stream), std::move(refusal));
}

std::shared_ptr<Link> SocketNetwork::connect(PeerId peer, const std::string& address) {
  auto link = make_link(peer);
  loop_.post([this, link, address] {
    Entry& entry = links_[link.get()] = {link, Side::kDialer, random_bytes(16)};
    try {
      entry.address = Address::decode(address);
      dial(entry, Hello::Purpose::kOpen);
    } catch (const ProtocolError& error) {
      link->close(concat("its address cannot be read (", error.what(), ")"));
    }
  });
  return link;
}

/// The callbacks can hold `entry`, since that owns the dialer.
void SocketNetwork::dial(Entry& entry, Hello::Purpose purpose, Duration delay) {
  const bool is_new = purpose == Hello::Purpose::kOpen;
  Dialer::Settings settings = dialer_settings(entry);
  if (is_new && doorbell_poller_ && entry.address.shared_memory) settings.medium = Medium::kLocal;
  settings.is_known = !is_new;
  settings.delay = delay;
  const auto begin = begin_for(entry, purpose, [&entry, purpose] {
    return purpose == Hello::Purpose::kProbe ? entry.connection : ++entry.connection;
  });
  const auto succeeded = [this, &entry, purpose](const Hello& theirs,
                                                 std::shared_ptr<Stream> stream) {
    finish_dialing(entry, purpose, theirs, std::move(stream));
  };
  const auto failed = [&entry](const std::string& reason) {
    const bool is_whole_reason = entry.break_reason.empty() || reason == kPeerEnded;
    entry.link->close(is_whole_reason ? reason : entry.break_reason + ", and " + reason);
  };
  entry.dialer = std::make_unique<Dialer>(loop_, std::move(settings), begin,
                                          Handshake::Callbacks{succeeded, failed});
}

void SocketNetwork::finish_dialing(Entry& entry, Hello::Purpose purpose, const Hello& theirs,
                                   std::shared_ptr<Stream> stream) {
  entry.dialer = nullptr;
  if (!theirs.refusal.empty()) {
    entry.link->close(describe_close_by_peer(theirs.refusal));
  } else if (purpose == Hello::Purpose::kProbe) {
    dial(entry, purpose, kProbeInterval);
  } else {
    attach(entry, std::move(stream));
  }
}

Dialer::Settings SocketNetwork::dialer_settings(const Entry& entry) const {
  Dialer::Settings settings{entry.address, Medium::kTcp, settings_.longest_outage, false};
  if (settings.address.host.empty()) settings.address.host = settings_.master;
  return settings;
}

/// `number` gives Hello::connection for each attempt.
Dialer::Begin SocketNetwork::begin_for(const Entry& entry, Hello::Purpose purpose,
                                       std::function<uint64_t()> number) {
  return [this, &entry, purpose, number = std::move(number)](Descriptor socket, Medium medium,
                                                             Handshake::Callbacks callbacks) {
    Hello hello = make_hello(medium, entry.address.token);
    hello.purpose = purpose;
    hello.link = entry.id;
    hello.connection = number();
    return begin_handshake(std::move(socket), Side::kDialer, std::move(hello),
                           std::move(callbacks));
  };
}

void SocketNetwork::dial_stripes(StreamLink& link, size_t count) {
  const auto found = links_.find(&link);
  if (found == links_.end()) return;
  Entry& entry = found->second;
  entry.stripe_deadline = Clock::now() + settings_.handshake_timeout;
  const size_t working = link.stripe_sender().size();
  for (size_t i = 0; i < count && has_room_for_stripe(working + i == 0); ++i) dial_stripe(entry);
  if (entry.stripe_dialers.empty()) link.stripe_sender().note_dialed();
}

void SocketNetwork::dial_stripe(Entry& entry) {
  const uint64_t id = ++entry.stripes_dialed;
  const auto begin = begin_for(entry, Hello::Purpose::kStripe, [id] { return id; });
  const auto ended = [&entry, id] {
    entry.stripe_dialers.erase(id);
    if (entry.stripe_dialers.empty()) entry.link->stripe_sender().note_dialed();
  };
  const auto succeeded = [&entry, id, ended](const Hello& theirs, std::shared_ptr<Stream> stream) {
    if (theirs.refusal.empty()) entry.link->stripe_sender().add(id, std::move(stream));
    ended();
  };
  entry.stripe_dialers[id] = std::make_unique<Dialer>(
      loop_, dialer_settings(entry), begin,
      Handshake::Callbacks{succeeded, [ended](const std::string&) { ended(); }});
}

/// Half of the stripes are kept for links that have none.
bool SocketNetwork::has_room_for_stripe(bool is_first) {
  size_t count = stripe_pool_.size();
  for (const auto& [link, entry] : links_) count += entry.stripe_dialers.size();
  return count < (is_first ? limits::kStripes : limits::kStripes / 2) && stripe_pool_.prepare();
}

Hello SocketNetwork::make_hello(Medium medium, std::string token) const {
  Hello hello{self_, std::move(token), medium, settings_.encrypt, greeting_};
  hello.address = address_.encode();
  return hello;
}

std::unique_ptr<Handshake> SocketNetwork::begin_handshake(Descriptor socket, Side side, Hello hello,
                                                          Handshake::Callbacks callbacks) {
  return std::make_unique<Handshake>(
      loop_, tls_, doorbell_poller_ ? &doorbell_poller_->doorbell() : nullptr, std::move(socket),
      side, std::move(hello), std::move(callbacks));
}

void SocketNetwork::attach(Entry& entry, std::shared_ptr<Stream> stream) {
  const std::shared_ptr<StreamLink> link = entry.link;
  entry.dialer = nullptr;
  entry.break_reason.clear();
  // A proxy in front of the first host may drop what the peer itself would refuse once it has
  // ended.
  if (!stream->rings_doorbell() && !entry.address.second_host.empty() &&
      peer_host_of(stream->socket()) == entry.address.second_host) {
    entry.address.host = std::exchange(entry.address.second_host, {});
  }
  try {
    if (stream->rings_doorbell()) {
      doorbell_poller_->add(link);
      link->attach(std::move(stream));
    } else if (entry.stream) {
      link->suspend();
      entry.stream->resume(std::move(stream));
      link->resume();
    } else {
      entry.stream = std::make_shared<ResumableStream>(std::move(stream), callbacks_for(link));
      link->attach(entry.stream);
    }
  } catch (const std::exception& error) {
    link->close(error.what());
  }
}

ResumableStream::Callbacks SocketNetwork::callbacks_for(const std::shared_ptr<StreamLink>& link) {
  const std::weak_ptr weak = link;
  const auto broken = [this, weak](const std::string& reason) {
    loop_.post([this, weak, reason] {
      const auto found = links_.find(weak.lock().get());
      if (found != links_.end() && found->second.stream->is_broken()) heal(found->second, reason);
    });
  };
  const auto writable = [this, weak] {
    loop_.post([weak] {
      if (const auto live = weak.lock()) live->write_backlog();
    });
  };
  return {broken, writable};
}

void SocketNetwork::heal(Entry& entry, const std::string& reason) {
  if (!entry.break_reason.empty()) return;
  entry.break_reason = reason;
  entry.link->suspend();
  if (entry.link->is_closing()) return;
  dial(entry, entry.side == Side::kDialer ? Hello::Purpose::kResume : Hello::Purpose::kProbe);
}

void SocketNetwork::deliver(StreamLink& link, Frame frame) {
  ++delivering_;
  const std::unique_ptr<std::atomic<int>, void (*)(std::atomic<int>*)> count_down(
      &delivering_, [](std::atomic<int>* count) { --*count; });
  if (!stopped_) listener_->on_frame(link.peer(), std::move(frame));
}

void SocketNetwork::remove(StreamLink& link, const std::string& reason) {
  if (doorbell_poller_) doorbell_poller_->remove(link);
  const auto entry = links_.find(&link);
  const bool is_dialing = entry != links_.end() && entry->second.dialer;
  const std::string dial_error = is_dialing ? entry->second.dialer->obstacle() : "";
  links_.erase(&link);
  if (stopped_) return;
  listener_->on_closed(link.peer(), link, dial_error.empty() ? reason : reason + "; " + dial_error);
}

void SocketNetwork::begin_polling() {
  if (doorbell_poller_) doorbell_poller_->begin_polling();
  sockets_.begin_polling();
}

void SocketNetwork::end_polling() {
  sockets_.end_polling();
  if (doorbell_poller_) doorbell_poller_->end_polling();
}

bool SocketNetwork::poll() {
  const bool rung = doorbell_poller_ && doorbell_poller_->poll();
  return sockets_.poll() || rung;
}

void SocketNetwork::clean_up() {
  const TimePoint now = Clock::now();
  // A peer may have stopped between setting its bit in the doorbell and signalling.
  if (doorbell_poller_) doorbell_poller_->poll();
  pages_->trim();
  for (auto& [link, entry] : links_) {
    link->tick();
    if (entry.stripe_dialers.empty() || now < entry.stripe_deadline) continue;
    entry.stripe_dialers.clear();
    link->stripe_sender().note_dialed();
  }
  for (Acceptor& acceptor : acceptors_) acceptor.expire(now - settings_.handshake_timeout);
  loop_.at(now + settings_.tick_interval, [this] { clean_up(); });
}

}  // namespace gradwire
