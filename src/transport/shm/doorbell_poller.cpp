#include "transport/shm/doorbell_poller.h"

#include <bit>

namespace gradwire {

void DoorbellPoller::start(EventLoop& loop) {
  watch_.emplace(loop, doorbell_.signal());
  watch();
}

void DoorbellPoller::stop() {
  watch_.reset();
  decltype(slots_) old;  // freed after the lock is released
  const MutexLock lock(mutex_);
  old.swap(slots_);
}

void DoorbellPoller::add(const std::shared_ptr<StreamLink>& link) {
  edit_slot(link->peer(), [&](Links& links) { links.push_back(link); });
}

void DoorbellPoller::remove(const StreamLink& link) {
  edit_slot(link.peer(), [&](Links& links) {
    std::erase_if(links, [&](const auto& each) { return each.get() == &link; });
  });
}

void DoorbellPoller::edit_slot(PeerId peer, const std::function<void(Links&)>& edit) {
  const MutexLock lock(mutex_);
  std::shared_ptr<const Links>& slot = slots_[Doorbell::slot_of(peer)];
  Links links = slot ? *slot : Links();
  edit(links);
  slot = std::make_shared<const Links>(std::move(links));
}

void DoorbellPoller::watch() {
  watch_->when_readable([this] {
    doorbell_.clear_signal();
    poll();
    watch();
  });
}

void DoorbellPoller::end_polling() {
  doorbell_.remove_listener();
  poll();
}

bool DoorbellPoller::poll() {
  const uint64_t rung = doorbell_.take();
  for (uint64_t rest = rung; rest != 0; rest &= rest - 1) {
    std::shared_ptr<const Links> links;
    {
      const MutexLock lock(mutex_);
      links = slots_[std::countr_zero(rest)];
    }
    if (!links) continue;  // the link reads when it is attached
    for (const auto& link : *links) link->service();
  }
  return rung != 0;
}

}  // namespace gradwire
