#include "transport/stream/socket_set.h"

#include <array>

#include "os/epoll.h"

namespace gradwire {
namespace {

constexpr int kSpinsPerMessage = 32;
constexpr int kBatch = 16;

}  // namespace

SocketSet::SocketSet() : sockets_(create_epoll()), gate_(create_epoll()) {
  if (!control_epoll(gate_, EPOLL_CTL_ADD, sockets_.get(), EPOLLIN))
    throw_errno("cannot watch sockets");
}

void SocketSet::start(EventLoop& loop) {
  watch_.emplace(loop, gate_.get());
  watch();
}

void SocketSet::stop() {
  watch_.reset();
}

void SocketSet::add(int socket, Job read) {
  const MutexLock lock(mutex_);
  if (!control_epoll(sockets_, EPOLL_CTL_ADD, socket, EPOLLIN))
    throw_errno("cannot watch its socket");
  readers_[socket] = std::make_shared<const Job>(std::move(read));
}

void SocketSet::remove(int socket) {
  const MutexLock lock(mutex_);
  if (readers_.erase(socket) != 0) control_epoll(sockets_, EPOLL_CTL_DEL, socket, 0);
}

void SocketSet::watch() {
  watch_->when_readable([this] {
    read_ready(kBatch);
    watch();
  });
}

bool SocketSet::read_ready(int most) {
  std::array<epoll_event, kBatch> events;  // NOLINT(*-member-init): the kernel fills it
  const int count = epoll_wait(sockets_.get(), events.data(), most, 0);
  for (int i = 0; i < count; ++i) {
    spins_left_.store(kSpinsPerMessage, std::memory_order_relaxed);
    std::shared_ptr<const Job> read;
    {
      const MutexLock lock(mutex_);
      const int socket = events[i].data.fd;
      if (const auto found = readers_.find(socket); found != readers_.end()) read = found->second;
    }
    if (read) (*read)();
  }
  return count > 0;
}

void SocketSet::begin_polling() {
  ++pollers_;
  if (spins_left_.load(std::memory_order_relaxed) <= 0) return;
  --spins_left_;
  const MutexLock lock(mutex_);
  set_muted(true);
}

/// The sockets are level-triggered, so whatever came unread wakes the I/O thread now.
void SocketSet::end_polling() {
  if (--pollers_ != 0 || !muted_) return;
  const MutexLock lock(mutex_);
  if (pollers_ == 0) set_muted(false);
}

void SocketSet::set_muted(bool muted) {
  if (muted_.exchange(muted) == muted) return;
  control_epoll(gate_, EPOLL_CTL_MOD, sockets_.get(), muted ? 0U : EPOLLIN);
}

}  // namespace gradwire
