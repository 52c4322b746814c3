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
  clockid_t cpu_clock = 0;
  pthread_getcpuclockid(pthread_self(), &cpu_clock);
  lock_.add_reader({this, context_, trainer_, cpu_clock});
}

void ParameterLock::Reader::leave() {
  if (wanted_) lock_.remove_reader(this);
}

ParameterLock::Writer::Writer(ParameterLock& lock, PeerId trainer) : lock_(lock) {
  lock.add_writer(trainer);
}

ParameterLock::Writer::~Writer() {
  lock_.remove_writer();
}

bool ParameterLock::Writer::overlapped(GlobalId context) {
  return lock_.has_overlapped(context);
}

void ParameterLock::add_reader(const ActiveReader& reader) {
  MutexLock lock(mutex_);
  while (excludes(reader) && writing_thread_ != std::this_thread::get_id()) changed_.wait(lock);
  readers_.push_back(reader);
}

void ParameterLock::remove_reader(const Reader* reader) {
  const MutexLock lock(mutex_);
  const auto active = std::ranges::find(readers_, reader, &ActiveReader::reader);
  if (excludes(*active)) {
    overlapped_.push_back(active->context);
    changed_.notify_all();
  }
  readers_.erase(active);
}

void ParameterLock::add_writer(PeerId trainer) {
  MutexLock lock(mutex_);
  if (writers_++ > 0) return;
  writing_thread_ = std::this_thread::get_id();
  writing_trainer_ = trainer;
  const auto is_awaited = [this](const ActiveReader& reader) {
    mutex_.assume_held();
    return waits_for(reader);
  };
  const auto may_write = [&] {
    mutex_.assume_held();
    return std::ranges::none_of(readers_, is_awaited);
  };
  sample_cpu_times(/*may_become_idle=*/false);
  const TimePoint deadline = Clock::now() + kLongestWaitForReader;
  while (!changed_.wait_for(lock, kIdleWindow, may_write)) {
    sample_cpu_times(/*may_become_idle=*/true);
    if (Clock::now() < deadline) continue;
    for (ActiveReader& reader : readers_) reader.overdue = reader.overdue || waits_for(reader);
  }
  overlapped_.clear();
}

void ParameterLock::remove_writer() {
  const MutexLock lock(mutex_);
  if (--writers_ == 0) changed_.notify_all();
}

bool ParameterLock::has_overlapped(GlobalId context) {
  const MutexLock lock(mutex_);
  return std::ranges::count(overlapped_, context) > 0 ||
         std::ranges::any_of(readers_, [&](const ActiveReader& reader) {
           return reader.context == context && cpu_time_of(reader.cpu_clock) != reader.cpu_time;
         });
}

bool ParameterLock::excludes(const ActiveReader& reader) const {
  return writers_ > 0 && reader.trainer != writing_trainer_;
}

bool ParameterLock::waits_for(const ActiveReader& reader) const {
  return excludes(reader) && !reader.idle && !reader.overdue;
}

/// A reader that has used little CPU time since the last sample is idle.
void ParameterLock::sample_cpu_times(bool may_become_idle) {
  for (ActiveReader& reader : readers_) {
    if (!excludes(reader)) continue;
    const Duration before = std::exchange(reader.cpu_time, cpu_time_of(reader.cpu_clock));
    reader.idle = (reader.idle || may_become_idle) && reader.cpu_time - before < kIdleCpuTime;
  }
}

}  // namespace gradwire
