#include "base/process.h"

#include <pthread.h>

#include <atomic>

namespace gradwire {
namespace {

std::atomic<uint32_t> generation = 0;
std::atomic<uint32_t> forks = 0;

// Counted before and after, so that a mark made while a fork is under way also sees a change.
const int kWatchingForks = pthread_atfork([] { ++forks; }, [] { ++forks; }, [] { ++generation; });

}  // namespace

ProcessMark::ProcessMark() : generation_(generation), forks_(forks) {}

bool ProcessMark::inherited() const {
  return generation.load(std::memory_order_relaxed) != generation_;
}

bool ProcessMark::forked_since() const {
  return forks != forks_;
}

}  // namespace gradwire
