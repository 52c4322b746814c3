#include "transport/connection/acceptor.h"

#include "base/limits.h"
#include "os/socket.h"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

/// A handshake this young keeps its place even when others queue for one.
constexpr Duration kProtectedAge = 1s;
constexpr Duration kPause = 10ms;

}  // namespace

Acceptor::Acceptor(EventLoop& loop, Descriptor listener, Begin begin, Accepted accepted)
    : loop_(loop),
      listener_(std::move(listener)),
      watch_(loop, listener_.get()),
      begin_(std::move(begin)),
      accepted_(std::move(accepted)) {
  watch_.when_readable([this] { accept(); });
}

void Acceptor::accept() {
  bool can_go_on = make_room();
  try {
    if (Descriptor socket = can_go_on ? accept_connection(listener_) : Descriptor()) {
      std::list<Pending> added(1);
      const auto entry = added.begin();
      const auto succeeded = [this, entry](const Hello& hello, std::shared_ptr<Stream> stream) {
        pending_.erase(entry);
        accepted_(hello, std::move(stream));
      };
      const auto failed = [this, entry](const std::string&) { pending_.erase(entry); };
      *entry = {Clock::now(), begin_(std::move(socket), {succeeded, failed})};
      pending_.splice(pending_.end(), added);
    }
  } catch (const std::exception&) {
    can_go_on = false;  // out of descriptors or memory
  }
  // Meanwhile connections wait in the kernel's backlog.
  const auto resume = [this] { watch_.when_readable([this] { accept(); }); };
  can_go_on ? resume() : loop_.at(Clock::now() + kPause, resume);
}

bool Acceptor::make_room() {
  if (pending_.size() < limits::kPendingHandshakes) return true;
  if (Clock::now() - pending_.front().began < kProtectedAge) return false;
  pending_.pop_front();
  return true;
}

void Acceptor::expire(TimePoint cutoff) {
  while (!pending_.empty() && pending_.front().began < cutoff) pending_.pop_front();
}

}  // namespace gradwire
