#include "os/event_loop.h"

#include <pthread.h>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <thread>

#include "base/mutex.h"

namespace gradwire {

struct EventLoop::State {
  std::unique_ptr<asio::io_context> io = std::make_unique<asio::io_context>(1);
  std::thread thread;
  Mutex mutex;
  bool stopped GUARDED_BY(mutex) = false;
};

struct EventLoop::Watch::State : std::enable_shared_from_this<State> {
  State(asio::io_context& io, int number) : descriptor(io, number) {}

  void wait(asio::posix::descriptor_base::wait_type readiness, Job job) {
    descriptor.async_wait(readiness,
                          [self = weak_from_this(), job = std::move(job)](const asio::error_code&) {
                            if (!self.expired()) job();
                          });
  }

  asio::posix::stream_descriptor descriptor;
};

EventLoop::Watch::Watch(EventLoop& loop, int descriptor)
    : state_(std::make_shared<State>(*loop.state_->io, descriptor)) {}

EventLoop::Watch::~Watch() {
  state_->descriptor.release();
}

void EventLoop::Watch::when_readable(Job job) {
  state_->wait(asio::posix::descriptor_base::wait_read, std::move(job));
}

void EventLoop::Watch::when_writable(Job job) {
  state_->wait(asio::posix::descriptor_base::wait_write, std::move(job));
}

EventLoop::EventLoop() : state_(std::make_unique<State>()) {
  // Asio opens its descriptors on first use. Here, running out of them is an error to the user.
  const asio::steady_timer first_use(*state_->io);
  state_->thread = std::thread([io = state_->io.get()] {
    pthread_setname_np(pthread_self(), "gradwire-io");
    const auto keep_running = asio::make_work_guard(*io);
    io->run();
  });
}

EventLoop::~EventLoop() {
  stop([] {});
}

void EventLoop::post(Job job) {
  const MutexLock lock(state_->mutex);
  if (!state_->stopped) asio::post(*state_->io, std::move(job));
}

void EventLoop::at(TimePoint when, Job job) {
  const MutexLock lock(state_->mutex);
  if (state_->stopped) return;
  auto timer = std::make_shared<asio::steady_timer>(*state_->io, when);
  timer->async_wait([timer, job = std::move(job)](const asio::error_code&) { job(); });
}

void EventLoop::stop(const Job& last) {
  {
    const MutexLock lock(state_->mutex);
    if (std::exchange(state_->stopped, true)) return;
  }
  asio::post(*state_->io, [&] {
    last();
    state_->io->stop();
  });
  state_->thread.join();
  state_->io.reset();
}

}  // namespace gradwire
