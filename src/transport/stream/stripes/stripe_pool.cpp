#include "transport/stream/stripes/stripe_pool.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/limits.h"
#include "os/epoll.h"
#include "os/memory_cache.h"

namespace gradwire {
namespace {

/// glibc gives a thread a stack of 8 MiB and an arena of 64.
constexpr size_t kThreadAddressSpace = 72 * limits::kMiB;

}  // namespace

StripePool::Settings StripePool::Settings::for_cores(size_t cores) {
  return {std::clamp<size_t>(cores, 1, 4), std::clamp<size_t>(cores, 1, 8)};
}

size_t StripePool::size() {
  const MutexLock lock(mutex_);
  return handlers_.size();
}

void StripePool::open() {
  Descriptor epoll = create_epoll();
  Descriptor signal = Descriptor::open([] { return eventfd(0, EFD_CLOEXEC); });
  if (!signal || !control_epoll(epoll, EPOLL_CTL_ADD, signal.get(), EPOLLIN)) {
    throw_errno("cannot watch stripes");
  }
  epoll_ = std::move(epoll);
  stop_signal_ = std::move(signal);
}

bool StripePool::prepare() {
  if (!has_spare_descriptors()) return false;
  const MutexLock lock(mutex_);
  try {
    if (threads_.size() < std::min(handlers_.size() + 1, settings_.threads) &&
        has_spare_address_space(kThreadAddressSpace)) {
      if (!epoll_) open();
      threads_.emplace_back([this] { run(); });
    }
  } catch (const std::exception&) {
    // Ignore it: stripes only save time, and the threads that there are must do.
  }
  return !threads_.empty();
}

bool StripePool::add(int socket, Job handler) {
  if (!prepare()) return false;
  const MutexLock lock(mutex_);
  if (!control_epoll(epoll_, EPOLL_CTL_ADD, socket, EPOLLONESHOT)) return false;
  handlers_[socket] = std::make_shared<const Job>(std::move(handler));
  return true;
}

void StripePool::arm(int socket, Interest interest) {
  uint32_t events = EPOLLONESHOT | EPOLLRDHUP;
  if (interest == Interest::kInput || interest == Interest::kInputOrRoom) events |= EPOLLIN;
  if (interest == Interest::kRoom || interest == Interest::kInputOrRoom) events |= EPOLLOUT;
  control_epoll(epoll_, EPOLL_CTL_MOD, socket, events);
}

void StripePool::remove(int socket) {
  std::shared_ptr<const Job> handler;  // dropped after the lock is released
  const MutexLock lock(mutex_);
  if (auto entry = handlers_.extract(socket)) {
    handler = std::move(entry.mapped());
    control_epoll(epoll_, EPOLL_CTL_DEL, socket, 0);
  }
}

void StripePool::run() {
  pthread_setname_np(pthread_self(), "gradwire-stripe");
  for (;;) {
    epoll_event event{};
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const int socket = event.data.fd;
    if (socket == stop_signal_.get()) return;
    MutexLock lock(mutex_);
    const auto found = handlers_.find(socket);
    if (found == handlers_.end()) continue;
    const std::shared_ptr<const Job> handler = found->second;
    lock.unlock();
    (*handler)();
  }
}

void StripePool::stop() {
  MutexLock lock(mutex_);
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  if (!threads.empty()) eventfd_write(stop_signal_.get(), 1);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace gradwire
