#include "transport/connection/socket_network.h"

#include <thread>

#include "base/printable.h"
#include "base/text.h"
#include "os/socket.h"
#include "transport/stream/linger.h"

namespace gradwire {
namespace {

constexpr Duration kCleanUpInterval = std::chrono::seconds(1);
constexpr Duration kRedialPause = std::chrono::milliseconds(250);

std::string local_name(const std::string& token) {
  return "gradwire-" + to_hex(token);
}

}  // namespace

SocketNetwork::SocketNetwork(Settings settings, const Key& key)
    : settings_(std::move(settings)), tls_(key), tcp_listener_(listen_tcp(settings_.host, 0)) {
  address_ = {settings_.host, port_of(tcp_listener_), random_bytes(16)};
  set_retransmit_limits(tcp_listener_, settings_.longest_outage);
  if (!settings_.shared_memory) return;
  try {
    doorbell_poller_.emplace();
    local_listener_ = listen_local(local_name(address_.token));
    address_.shared_memory = true;
  } catch (const IoError&) {
    doorbell_poller_.reset();  // TCP serves this host as well
  }
}

SocketNetwork::~SocketNetwork() {
  stop();
}

std::string SocketNetwork::Address::encode() const {
  return Writer().put(host).put(port).put(token).put(shared_memory).take();
}

SocketNetwork::Address SocketNetwork::Address::decode(std::string_view bytes) {
  Reader in(bytes);
  return {std::string(in.get_text()), in.get<uint16_t>(), std::string(in.get_text()),
          in.get<bool>()};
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
  while (delivering_ != 0) std::this_thread::yield();
  pages_->close();
}

void SocketNetwork::listen(Descriptor socket, Medium medium) {
  const auto begin = [this, medium](Descriptor accepted, Handshake::Callbacks callbacks) {
    return begin_handshake(std::move(accepted), Side::kAcceptor, medium, address_.token,
                           std::move(callbacks));
  };
  const auto accepted = [this](const Hello& hello, std::shared_ptr<Stream> stream) {
    const auto link = std::make_shared<StreamLink>(hello.sender, static_cast<Owner&>(*this), loop_,
                                                   sockets_, *pages_);
    if (!listener_->on_accept(hello.sender, hello.greeting, link)) {
      FrameWriter refusal;
      refusal.close(listener_->why_refused(hello.sender));
      return drain_and_close(loop_, std::move(stream), std::move(refusal));
    }
    links_[link.get()] = {link};
    attach(link, std::move(stream));
  };
  acceptors_.emplace_back(loop_, std::move(socket), begin, accepted);
}

std::shared_ptr<Link> SocketNetwork::connect(PeerId peer, const std::string& address) {
  auto link =
      std::make_shared<StreamLink>(peer, static_cast<Owner&>(*this), loop_, sockets_, *pages_);
  loop_.post([this, link, address] {
    links_[link.get()] = {link};
    try {
      const Address target = Address::decode(address);
      dial(link, target, doorbell_poller_ && target.shared_memory ? Medium::kLocal : Medium::kTcp);
    } catch (const ProtocolError& error) {
      link->close(concat("its address cannot be read (", error.what(), ")"));
    }
  });
  return link;
}

/// Whether a peer is on this host is settled by trying, which no hostname can get wrong.
void SocketNetwork::dial(const std::shared_ptr<StreamLink>& link, const Address& address,
                         Medium medium) {
  const std::string& host = address.host.empty() ? settings_.master : address.host;
  const std::string dial_error = concat("it cannot be reached at ", host, " port ", address.port);
  const auto failed = [this, link, address, medium, dial_error](const std::string& reason) {
    links_.at(link.get()) = {link};
    if (medium == Medium::kLocal) {
      dial(link, address, Medium::kTcp);
    } else if (reason == kNoRoute && settings_.longest_outage > Duration::zero()) {
      links_.at(link.get()).dial_error = concat(dial_error, " (", reason, ")");
      loop_.at(Clock::now() + kRedialPause, [this, link, address] {
        if (links_.contains(link.get())) dial(link, address, Medium::kTcp);
      });
    } else {
      link->close(concat(dial_error, " (", reason, ")"));
    }
  };
  const auto succeeded = [this, link](const Hello&, std::shared_ptr<Stream> stream) {
    links_.at(link.get()) = {link};
    attach(link, std::move(stream));
  };
  try {
    Descriptor socket = medium == Medium::kLocal ? connect_local(local_name(address.token))
                                                 : connect_tcp(host, address.port);
    if (medium == Medium::kTcp && settings_.longest_outage > Duration::zero()) {
      set_retransmit_limits(socket, settings_.longest_outage);
      loop_.at(Clock::now() + settings_.longest_outage / 2,
               [this, dial_error, weak = std::weak_ptr(link)] {
                 const auto entry = links_.find(weak.lock().get());
                 if (entry == links_.end() || !entry->second.dialing) return;
                 entry->second.dial_error = concat(dial_error, " (", kNoRoute, ")");
               });
    }
    links_.at(link.get()).dialing = begin_handshake(std::move(socket), Side::kDialer, medium,
                                                    address.token, {succeeded, failed});
  } catch (const std::exception& error) {
    failed(error.what());
  }
}

std::unique_ptr<Handshake> SocketNetwork::begin_handshake(Descriptor socket, Side side,
                                                          Medium medium, const std::string& token,
                                                          Handshake::Callbacks callbacks) {
  return std::make_unique<Handshake>(
      loop_, tls_, doorbell_poller_ ? &doorbell_poller_->doorbell() : nullptr, std::move(socket),
      side, Hello{self_, token, medium, settings_.encrypt, greeting_}, std::move(callbacks));
}

void SocketNetwork::attach(const std::shared_ptr<StreamLink>& link,
                           std::shared_ptr<Stream> stream) {
  if (stream->rings_doorbell()) doorbell_poller_->add(link);
  try {
    link->attach(std::move(stream));
  } catch (const std::exception& error) {
    link->close(error.what());
  }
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
  const std::string dial_error = entry == links_.end() ? "" : entry->second.dial_error;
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
  for (auto& [link, entry] : links_) link->trim();
  for (Acceptor& acceptor : acceptors_) acceptor.expire(now - settings_.handshake_timeout);
  loop_.at(now + kCleanUpInterval, [this] { clean_up(); });
}

}  // namespace gradwire
