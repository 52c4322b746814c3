#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>

#include "base/mutex.h"

namespace fake {

using gradwire::Mutex;
using gradwire::MutexLock;

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kDevices = 2;
/// For each device. The first is its default stream.
inline constexpr c10::StreamId kStreams = 32;

class Queue;

/// The first `count` kernels of a stream.
struct Position {
  Queue* queue = nullptr;
  uint64_t count = 0;
};

/// The thread behind one stream. It lives as long as the process. Thread-safe.
class Queue {
 public:
  static Queue& of(c10::Stream stream);

  void push(std::function<void()> kernel);
  /// Later kernels wait for `other`.
  void push_wait(Position other);
  Position end();

  bool has_reached(uint64_t count);
  /// As `has_reached`, for somebody who asks until it has.
  bool poll(uint64_t count);
  /// Throws once any kernel has failed.
  void wait_for(uint64_t count);

 private:
  struct Kernel {
    std::function<void()> run;
    std::chrono::steady_clock::time_point due;
  };

  void hurry(uint64_t count, MutexLock& lock) REQUIRES(mutex_);
  [[noreturn]] void run();

  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<Kernel> kernels_ GUARDED_BY(mutex_);
  uint64_t pushed_ GUARDED_BY(mutex_) = 0;
  uint64_t finished_ GUARDED_BY(mutex_) = 0;
  uint64_t awaited_ GUARDED_BY(mutex_) = 0;
};

/// A kernel's failure is sticky: from then on, every call of the driver throws.
void throw_if_faulted();

/// Comes before each call of the driver that needs a context, which it makes.
void use_context(c10::DeviceIndex device);
bool has_context(c10::DeviceIndex device);

/// This thread's.
c10::Stream current_stream(c10::Device device);
c10::DeviceIndex& current_device();
void set_current_stream(c10::Stream stream);

}  // namespace fake
