#include "base/fork_detector.h"

#include <pthread.h>

#include <atomic>

namespace gradwire {
namespace {

std::atomic<uint32_t> generation = 0;

const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { ++generation; });

}  // namespace

ForkDetector::ForkDetector() : generation_(generation) {}

bool ForkDetector::inherited() const {
  return generation.load(std::memory_order_relaxed) != generation_;
}

}  // namespace gradwire
