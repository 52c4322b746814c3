#include "simulation/strands.h"

#include <algorithm>
#include <utility>

namespace gradwire::simulation {

void Strands::Strand::set_turn(bool turn) {
  const std::lock_guard lock(mutex);
  has_turn = turn;
  changed.notify_all();
}

void Strands::Strand::await_turn(bool turn) {
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return has_turn == turn; });
}

void Strands::start(Job job) {
  const auto strand = strands_.emplace(strands_.end());
  strand->thread = std::thread([self = &*strand, job = std::move(job)]() mutable {
    current = self;
    self->await_turn(true);
    std::exchange(job, nullptr)();
    self->set_turn(false);
  });
  run(strand);
}

void Strands::resume() {
  const auto is_ready = [](const Strand& each) { return each.is_over && each.is_over(); };
  for (auto ready = std::ranges::find_if(strands_, is_ready); ready != strands_.end();
       ready = std::ranges::find_if(strands_, is_ready)) {
    run(ready);
  }
}

void Strands::run(std::list<Strand>::iterator strand) {
  strand->is_over = nullptr;
  strand->set_turn(true);
  strand->await_turn(false);
  if (strand->is_over) return;
  strand->thread.join();
  strands_.erase(strand);
}

void Strands::wait(std::function<bool()> is_over) {
  current->is_over = std::move(is_over);
  current->set_turn(false);
  current->await_turn(true);
}

}  // namespace gradwire::simulation
