#include "simulation/fibers.h"

#include <algorithm>
#include <utility>

namespace gradwire::simulation {

void Fibers::Fiber::set_turn(bool turn) {
  const MutexLock lock(mutex);
  has_turn = turn;
  changed.notify_all();
}

void Fibers::Fiber::await_turn(bool turn) {
  MutexLock lock(mutex);
  changed.wait(lock, [&]() REQUIRES(mutex) { return has_turn == turn; });
}

void Fibers::start(Job job) {
  const auto fiber = fibers_.emplace(fibers_.end());
  fiber->thread = std::thread([self = &*fiber, job = std::move(job)]() mutable {
    current = self;
    self->await_turn(true);
    std::exchange(job, nullptr)();
    self->set_turn(false);
  });
  run(fiber);
}

void Fibers::resume() {
  const auto is_ready = [](const Fiber& each) { return each.is_over && each.is_over(); };
  for (auto ready = std::ranges::find_if(fibers_, is_ready); ready != fibers_.end();
       ready = std::ranges::find_if(fibers_, is_ready)) {
    run(ready);
  }
}

void Fibers::run(std::list<Fiber>::iterator fiber) {
  fiber->is_over = nullptr;
  fiber->set_turn(true);
  fiber->await_turn(false);
  if (fiber->is_over) return;
  fiber->thread.join();
  fibers_.erase(fiber);
}

void Fibers::wait(std::function<bool()> is_over) {
  current->is_over = std::move(is_over);
  current->set_turn(false);
  current->await_turn(true);
}

}  // namespace gradwire::simulation
