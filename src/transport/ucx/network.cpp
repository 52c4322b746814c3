#include "transport/ucx/network.h"

#include <algorithm>
#include <utility>

#include "transport/ucx/channel.h"

namespace gradwire::ucx {
namespace {

/// Ends the address of a worker that has UCX. One that has none does not read so far.
constexpr std::string_view kAddressSuffix = "\xffUCX";

}  // namespace

class UcxNetwork::UcxLink final : public Link {
 public:
  UcxLink(std::shared_ptr<Link> inner, std::shared_ptr<Channel> channel)
      : inner_(std::move(inner)), channel_(std::move(channel)) {}

  void send(FrameView frame) override { channel_->send(inner_, frame); }
  void close(std::string reason) override { inner_->close(std::move(reason)); }
  uint64_t bytes_received() const override {
    return inner_->bytes_received() + channel_->bytes_received();
  }
  std::string_view kind() const override {
    const std::string_view kind = inner_->kind();
    if (channel_->is_up() && kind == "shm") return "shm+ucx";
    return channel_->is_up() && kind == "tcp" ? "tcp+ucx" : kind;
  }

  Channel& channel() const { return *channel_; }

 private:
  const std::shared_ptr<Link> inner_;
  const std::shared_ptr<Channel> channel_;
};

UcxNetwork::UcxNetwork(Network& inner, std::unique_ptr<Fabric> fabric, Settings settings)
    : inner_(inner),
      settings_(std::move(settings)),
      fabric_(std::move(fabric)),
      context_(new ChannelContext{inner, *fabric_, settings_.allocate_on_device}) {
  context_->note_fallback = [this](const std::string& cause, const std::string& message) {
    note_fallback(cause, message);
  };
}

UcxNetwork::~UcxNetwork() {
  stop();
}

std::string UcxNetwork::address() const {
  return inner_.address().append(kAddressSuffix);
}

void UcxNetwork::start(PeerId self, std::string greeting, Network::Listener& listener) {
  context_->self = self;
  context_->listener = &listener;
  inner_.start(self, std::move(greeting), *this);
  tick();
}

std::shared_ptr<Link> UcxNetwork::connect(PeerId peer, const std::string& address) {
  const MutexLock lock(mutex_);  // from before the link can close
  const std::shared_ptr<UcxLink> link = wrap(peer, inner_.connect(peer, address));
  link->channel().open(address.ends_with(kAddressSuffix));
  return link;
}

/// UCX 1.13 can abort a process whose TCP connection is closed, from either end, before it is up.
void UcxNetwork::prepare_to_stop() {
  if (context_->stopping.exchange(true)) return;
  const TimePoint deadline = Clock::now() + settings_.time_to_stop;
  for (const auto& channel : channels()) channel->await_set_up(deadline);
}

void UcxNetwork::stop() {
  prepare_to_stop();
  inner_.stop();
  decltype(channels_) ending;
  {
    const MutexLock lock(mutex_);
    ending.swap(channels_);
    links_.clear();
  }
  for (const auto& [peer, channel] : ending) channel->end();
  fabric_->stop();
}

bool UcxNetwork::on_accept(PeerId peer, std::string_view greeting, std::shared_ptr<Link> link) {
  MutexLock lock(mutex_);
  const std::shared_ptr<UcxLink> wrapped = wrap(peer, link);
  lock.unlock();
  if (context_->listener->on_accept(peer, greeting, wrapped)) return true;
  forget(peer, *link);
  return false;
}

std::string UcxNetwork::why_refused(PeerId peer) {
  return context_->listener->why_refused(peer);
}

void UcxNetwork::on_frame(PeerId peer, Frame frame) {
  MutexLock lock(mutex_);
  const std::shared_ptr<Channel> channel = channels_.at(peer);
  lock.unlock();
  channel->on_frame(std::move(frame));
}

void UcxNetwork::on_closed(PeerId peer, const Link& link, const std::string& reason) {
  const std::shared_ptr<UcxLink> closed = forget(peer, link);
  closed->channel().end();
  context_->listener->on_closed(peer, *closed, reason);
}

std::shared_ptr<UcxNetwork::UcxLink> UcxNetwork::wrap(PeerId peer,
                                                      const std::shared_ptr<Link>& link) {
  std::shared_ptr<Channel>& channel = channels_[peer];
  if (!channel) channel = std::make_shared<Channel>(*context_, peer);
  channel->add_link(link);
  return links_[link.get()] = std::make_shared<UcxLink>(link, channel);
}

std::shared_ptr<UcxNetwork::UcxLink> UcxNetwork::forget(PeerId peer, const Link& link) {
  const MutexLock lock(mutex_);
  std::shared_ptr<UcxLink> wrapped = std::move(links_.extract(&link).mapped());
  if (!wrapped->channel().remove_link(link)) channels_.erase(peer);
  return wrapped;
}

std::vector<std::shared_ptr<Channel>> UcxNetwork::channels() {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Channel>> all;
  all.reserve(channels_.size());
  for (const auto& [peer, channel] : channels_) all.push_back(channel);
  return all;
}

void UcxNetwork::note_fallback(const std::string& cause, const std::string& message) {
  MutexLock lock(mutex_);
  if (!reported_causes_.insert(cause).second) return;
  lock.unlock();
  settings_.warn(message);
}

/// Counts in ticks, so that a worker that was itself stopped for a while blames nobody.
void UcxNetwork::tick() {
  const bool limited = settings_.timeout > Duration::zero();
  const Duration longest = std::chrono::seconds(1);
  const Duration interval =
      limited ? std::clamp<Duration>(settings_.timeout / 8, std::chrono::milliseconds(1), longest)
              : longest;
  for (const auto& channel : channels())
    channel->tick(limited ? settings_.timeout / interval + 1 : 0);
  fabric_->loop().at(Clock::now() + interval, [this] { tick(); });
}

}  // namespace gradwire::ucx
