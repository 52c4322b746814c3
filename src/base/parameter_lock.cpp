#include "base/parameter_lock.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

/// A reader counts as blocked once it has used less than 1% of a core for this long. That is longer
/// than a period of the kernel's CPU quotas, for which a busy thread can be held up.
constexpr Duration kIdleWindow = 250ms;
constexpr Duration kIdleCpuTime = kIdleWindow / 100;
/// For a reader that spins until the writer is done.
constexpr Duration kLongestWaitForReader = 10s;

thread_local ParameterLock::Reader* current_reader = nullptr;

Duration cpu_time_of(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

ParameterLock::Pause::Pause() : reader_(std::exchange(current_reader, nullptr)) {
  if (reader_ != nullptr) reader_->leave();
}

ParameterLock::Pause::~Pause() {
  current_reader = reader_;
  if (reader_ != nullptr) reader_->enter();
}

ParameterLock::Reader::Reader(ParameterLock& lock, GlobalId context, PeerId caller)
    : lock_(lock),
      context_(context),
      trainer_(context != 0 ? creator_of(context) : caller),
      wanted_(context != 0) {
  enter();
  current_reader = this;
}

ParameterLock::Reader::~Reader() {
  leave();
}

void ParameterLock::Reader::hold_current() {
  if (current_reader != nullptr && !std::exchange(current_reader->wanted_, true)) {
    current_reader->enter();
  }
}

PeerId ParameterLock::Reader::current_trainer(PeerId self) {
  return current_reader != nullptr ? current_reader->trainer_ : self;
}

void ParameterLock::Reader::enter() {
  if (!wanted_) return;
  Lock lock(lock_.mutex_);
  lock_.changed_.wait(lock, [this] {
    return !lock_.excludes(*this) || lock_.writing_thread_ == std::this_thread::get_id();
  });
  pthread_getcpuclockid(pthread_self(), &cpu_clock_);
  idle_ = overdue_ = false;
  lock_.readers_.push_back(this);
}

void ParameterLock::Reader::leave() {
  if (!wanted_) return;
  const Lock lock(lock_.mutex_);
  std::erase(lock_.readers_, this);
  if (!lock_.excludes(*this)) return;
  lock_.overlapped_.push_back(context_);
  lock_.changed_.notify_all();
}

ParameterLock::Writer::Writer(ParameterLock& lock, PeerId trainer) : lock_(lock) {
  Lock held(lock.mutex_);
  if (lock.writers_++ > 0) return;
  lock.writing_thread_ = std::this_thread::get_id();
  lock.writing_trainer_ = trainer;
  lock.await_readers(held);
  lock.overlapped_.clear();
}

ParameterLock::Writer::~Writer() {
  const Lock lock(lock_.mutex_);
  if (--lock_.writers_ == 0) lock_.changed_.notify_all();
}

bool ParameterLock::Writer::overlapped(GlobalId context) {
  const Lock lock(lock_.mutex_);
  return std::ranges::count(lock_.overlapped_, context) > 0 ||
         std::ranges::any_of(lock_.readers_, [&](const Reader* reader) {
           return reader->context_ == context &&
                  cpu_time_of(reader->cpu_clock_) != reader->cpu_time_;
         });
}

bool ParameterLock::excludes(const Reader& reader) const {
  return writers_ > 0 && reader.trainer_ != writing_trainer_;
}

void ParameterLock::await_readers(Lock& lock) {
  const auto is_awaited = [this](const Reader* reader) {
    return excludes(*reader) && !reader->idle_ && !reader->overdue_;
  };
  // Updates each reader's CPU time. One that has used little since the last look is idle.
  const auto look = [this](bool only_those_idle) {
    for (Reader* reader : readers_) {
      if (!excludes(*reader)) continue;
      const Duration before = std::exchange(reader->cpu_time_, cpu_time_of(reader->cpu_clock_));
      reader->idle_ =
          (reader->idle_ || !only_those_idle) && reader->cpu_time_ - before < kIdleCpuTime;
    }
  };
  look(/*only_those_idle=*/true);
  const TimePoint deadline = Clock::now() + kLongestWaitForReader;
  while (!changed_.wait_for(lock, kIdleWindow,
                            [&] { return std::ranges::none_of(readers_, is_awaited); })) {
    look(/*only_those_idle=*/false);
    if (Clock::now() < deadline) continue;
    for (Reader* reader : readers_) reader->overdue_ = reader->overdue_ || is_awaited(reader);
  }
}

}  // namespace gradwire
