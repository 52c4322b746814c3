#include "cluster/failure_detector.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace gradwire {
namespace {

/// A peer's Ping may wait for long behind the rest of what it sends. So after this many ticks in
/// which it was heard and got nothing, it gets a Pong unasked.
constexpr int kMostTicksWithoutSend = 2;

}  // namespace

FailureDetector::FailureDetector(Scheduler& scheduler, Router& router, Links& links,
                                 Duration timeout)
    : scheduler_(scheduler), links_(links), timeout_(timeout) {
  router.handle(MessageType::kPing, [this](PeerId from, Reader&, Frame&) {
    links_.send_heartbeat(from, MessageType::kPong);
  });
  router.handle(MessageType::kPong, [](PeerId, Reader&, Frame&) {});
}

void FailureDetector::start() {
  if (timeout_ > Duration::zero()) tick();
}

void FailureDetector::tick() {
  const std::optional<std::vector<Counters>> linked = links_.read_counters();
  if (!linked) return;
  const Duration interval = std::min<Duration>(timeout_ / 16, std::chrono::seconds(1));
  std::vector<PeerId> dead;
  for (const Counters& now : *linked) {
    History& history = histories_[now.peer];
    const Counters last = std::exchange(history.last, now);
    history.ticks_since_receive =
        now.bytes_received == last.bytes_received ? history.ticks_since_receive + 1 : 0;
    history.ticks_since_send =
        now.messages_sent == last.messages_sent ? history.ticks_since_send + 1 : 0;
    if ((history.ticks_since_receive + 1) * interval >= timeout_) {
      dead.push_back(now.peer);
    } else if (history.ticks_since_receive > 0) {
      links_.send_heartbeat(now.peer, MessageType::kPing);
    } else if (history.ticks_since_send >= kMostTicksWithoutSend) {
      links_.send_heartbeat(now.peer, MessageType::kPong);
    }
  }
  for (const PeerId peer : dead) {
    links_.disconnect(peer, concat("it was silent for the failure timeout of ",
                                   to_milliseconds(timeout_), " ms"));
  }
  scheduler_.at(scheduler_.now() + interval, [this] { tick(); });
}

}  // namespace gradwire
