#include "rpc/thread_reset.h"

#include <atomic>

#include "device/streams.h"
#include "rpc/autocast.h"
#include "torch_internals/thread_modes.h"

namespace gradwire {
namespace {

std::atomic<void (*)()> forget_default_device = nullptr;

const Autocast& initial_autocast() {
  thread_local const Autocast initial = Autocast::current_in_full();
  return initial;
}

}  // namespace

ThreadReset::ThreadReset(const Environment& env, const Peers& peers)
    : active_(!peers.is_stopping() && env.scheduler.is_pool_thread()) {
  if (active_) initial_autocast();
}

ThreadReset::~ThreadReset() {
  if (!active_) return;
  if (has_function_modes()) {
    if (const auto forget = forget_default_device.load()) forget();
  }
  close_autocast_blocks();
  reset_thread_modes();
  initial_autocast().restore_in_full();
  reset_device_and_streams();
}

void ThreadReset::before_dropping_function_modes(void (*forget)()) {
  forget_default_device = forget;
}

}  // namespace gradwire
