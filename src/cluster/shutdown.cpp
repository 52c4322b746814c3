#include "cluster/shutdown.h"

namespace gradwire {

Shutdown::Shutdown(Peers& peers, WorkTracker& work_tracker)
    : peers_(peers), work_tracker_(work_tracker) {
  if (peers.is_dynamic()) return;
  peers.handle(MessageType::kProbe, [this](PeerId from, Reader&, Frame&) {
    update([&] {
      mutex_.assume_held();
      probed_by_.insert(from);
    });
  });
  peers.handle(MessageType::kReport, [this](PeerId from, Reader& in, Frame&) {
    const auto epoch = in.get<uint64_t>();
    update([&] {
      mutex_.assume_held();
      if (unreported_.erase(from) != 0) epochs_[from] = epoch;
    });
  });
  peers.handle(MessageType::kStop, [this](PeerId from, Reader&, Frame&) {
    peers_.send(from, message(MessageType::kReport).put(uint64_t{0}));
    finished_.set();
  });
  peers.on_lost([this](PeerId lost) {
    update([&] {
      mutex_.assume_held();
      unreported_.erase(lost);
    });
  });
}

Event& Shutdown::begin() {
  work_tracker_.watch([this] { update([] {}); });
  update([&] {
    mutex_.assume_held();
    begun_ = true;
  });
  return finished_;
}

PeerId Shutdown::awaited() {
  const MutexLock lock(mutex_);
  if (!work_tracker_.idle_epoch()) return peers_.self().id;
  return unreported_.empty() ? coordinator_ : *unreported_.begin();
}

template <class Change>
void Shutdown::update(const Change& change) {
  const PeerId self = peers_.self().id;
  Peers::Deferred deferred;
  bool finished = false;
  {
    const MutexLock lock(mutex_);
    change();
    if (!begun_ || finished_.is_set()) return;
    while (coordinator_ != self && !peers_.watch(coordinator_)) ++coordinator_;
    finished = peers_.is_lost(self) || (coordinator_ == self && coordinate(deferred));
    answer_probes(deferred);
  }
  peers_.send(deferred);
  if (finished) finished_.set();
}

/// Only this worker's own coordinator gets an answer. A worker that the coordinator has given up
/// on takes itself for the next one, and must not stop those that are still needed.
void Shutdown::answer_probes(Peers::Deferred& deferred) {
  const std::optional<uint64_t> epoch = work_tracker_.idle_epoch();
  if (!epoch || probed_by_.erase(coordinator_) == 0) return;
  deferred.emplace_back(coordinator_, message(MessageType::kReport).put(*epoch));
}

/// Ends the round if it is complete. True if it was the last, in which everyone confirms the Stop.
/// Of two links to a worker, one could otherwise close before the other has brought the Stop, and
/// that worker would try every other as its coordinator.
bool Shutdown::coordinate(Peers::Deferred& deferred) {
  if (!unreported_.empty()) return false;
  if (stopping_) return true;
  stopping_ = !epochs_.empty() && epochs_ == previous_epochs_;
  previous_epochs_ = std::exchange(epochs_, {});
  for (const Member* member : peers_.members()) {
    const bool is_self = member->id == peers_.self().id;
    if (peers_.is_lost(member->id) || (stopping_ && is_self)) continue;
    deferred.emplace_back(member->id,
                          message(stopping_ ? MessageType::kStop : MessageType::kProbe));
    unreported_.insert(member->id);
  }
  return stopping_ && unreported_.empty();
}

}  // namespace gradwire
