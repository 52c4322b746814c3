#include "transport/connection/dialer.h"

#include <algorithm>

#include "base/printable.h"
#include "base/text.h"
#include "os/socket.h"

namespace gradwire {
namespace {

constexpr Duration kRedialPause = std::chrono::milliseconds(250);
/// The pause grows by this after each connection that breaks in its handshake.
constexpr Duration kBrokenPause = std::chrono::milliseconds(2);
constexpr int kMostBrokenAttempts = 4;
/// The time for a connection to one of two hosts grows by this with each attempt.
constexpr Duration kHostPatience = std::chrono::milliseconds(500);

}  // namespace

std::string SocketNetworkAddress::local_name() const {
  return "gradwire-" + to_hex(token);
}

Dialer::Dialer(EventLoop& loop, Settings settings, Begin begin, Handshake::Callbacks callbacks)
    : loop_(loop),
      settings_(std::move(settings)),
      begin_(std::move(begin)),
      callbacks_(std::move(callbacks)),
      hosts_{settings_.address.host} {
  const std::string& second = settings_.address.second_host;
  if (!second.empty() && second != hosts_.front()) hosts_.push_back(second);
  dial_after(settings_.delay);
}

/// Whether a peer is on this host is settled by trying, which no hostname can get wrong.
void Dialer::dial() {
  const auto succeeded = [this](const Hello& theirs, std::shared_ptr<Stream> stream) {
    attempt_ = nullptr;
    const auto report = callbacks_.succeeded;
    report(theirs, std::move(stream));
  };
  const auto failed = [this](const std::string& reason) { note_failure(reason); };
  try {
    const bool is_local = settings_.medium == Medium::kLocal;
    Descriptor socket = is_local ? connect_local(settings_.address.local_name())
                                 : connect_tcp(hosts_.front(), settings_.address.port);
    if (!is_local) set_retransmit_limits(socket, settings_.longest_outage);
    handshake_ = begin_(std::move(socket), settings_.medium, {succeeded, failed});
    if (is_local) return;
  } catch (const std::exception& error) {
    return note_failure(error.what());
  }
  if (settings_.longest_outage > Duration::zero()) {
    after(settings_.longest_outage / 2, [this] { obstacle_ = describe(kNoRoute); });
  }
  if (hosts_.size() > 1) after(++attempts_ * kHostPatience, [this] { try_other_host(); });
}

void Dialer::try_other_host() {
  if (handshake_->is_connected()) return;
  obstacle_ = describe(kNoRoute);
  std::ranges::reverse(hosts_);
  dial_after({});
}

void Dialer::note_failure(const std::string& reason) {
  if (std::exchange(settings_.medium, Medium::kTcp) == Medium::kLocal) return dial_after({});
  const bool has_timeout = settings_.longest_outage > Duration::zero();
  const std::string description = describe(reason);
  if (reason == kNoRoute && has_timeout) {
    obstacle_ = description;
    std::ranges::reverse(hosts_);
    return dial_after(kRedialPause);
  }
  if (is_broken_connection(reason) &&
      (++broken_attempts_ < kMostBrokenAttempts || (settings_.is_known && has_timeout))) {
    return dial_after(std::min(broken_attempts_ * kBrokenPause, kRedialPause));
  }
  hosts_.erase(hosts_.begin());
  if (!hosts_.empty()) return dial_after({});
  attempt_ = nullptr;
  obstacle_.clear();
  const auto report = callbacks_.failed;
  if (reason != kRefused) return report(description);
  report(settings_.is_known ? kPeerEnded : concat(description, ". Most likely ", kPeerEnded));
}

void Dialer::dial_after(Duration pause) {
  handshake_ = nullptr;
  attempt_ = std::make_shared<bool>();
  after(pause, [this] { dial(); });
}

std::string Dialer::describe(std::string_view reason) const {
  return concat("it cannot be reached at ", hosts_.front(), " port ", settings_.address.port, " (",
                reason, ")");
}

void Dialer::after(Duration pause, Job job) {
  loop_.at(Clock::now() + pause, [attempt = std::weak_ptr(attempt_), job = std::move(job)] {
    if (!attempt.expired()) job();
  });
}

}  // namespace gradwire
