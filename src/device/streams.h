#pragma once

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "torch_internals/accelerators.h"

/// Orders accelerator work between threads, by events and never by waiting for a whole device.
///
/// Functions and other workers' backward passes run on each device's default stream, the one that a
/// thread has until it chooses another. So they see each other's work, and
/// only a thread on a *side* stream has anything to do here. Nothing here starts an accelerator.
namespace gradwire {

c10::Stream default_stream(c10::Device device);

/// This thread's, one for each device. Empty while the process uses no accelerator.
std::vector<c10::Stream> current_streams();

inline bool is_on_accelerator(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_cpu() && at::isAccelerator(tensor.device().type());
}
std::vector<at::Tensor> on_accelerators(const std::vector<at::Tensor>& tensors);

/// An event that marks the work that a stream had been given when the event was made.
class StreamEvent {
 public:
  explicit StreamEvent(c10::Stream stream);
  StreamEvent(StreamEvent&& other) noexcept
      : stream_(other.stream_), event_(std::exchange(other.event_, std::nullopt)) {}
  StreamEvent& operator=(StreamEvent&&) = delete;
  ~StreamEvent();

  c10::Stream stream() const { return stream_; }

  /// Makes `other`, of the same device, wait for the event. The thread goes on.
  void precede(c10::Stream other) const;
  bool has_passed() const;
  /// Makes this thread wait for the event. It sleeps, unless the wait is short.
  void wait() const;

 private:
  const c10::Stream stream_;
  std::optional<c10::Event> event_;
};

/// For state that all of a worker's threads use: this thread's streams wait for what the default
/// streams have been given so far, and the other way round.
void wait_default_streams();
void join_default_streams();

/// Makes this thread wait for its streams if one of `tensors` is pinned, since a stream may still
/// be filling it.
void wait_for_pinned(const std::vector<at::Tensor>& tensors);

/// Puts this thread on the first device and on the default streams, which then wait for the work on
/// the streams that it leaves.
void reset_device_and_streams() noexcept;

/// Once `tensor` is freed, its memory is not reused before what `stream` was given until then.
void record_stream(const at::Tensor& tensor, c10::Stream stream);
/// For this thread's stream on the tensor's device, if it is on an accelerator.
void record_current_stream(const at::Tensor& tensor);

/// The events that order the streams of a value's consumers after those of its producer.
class StreamSync {
 public:
  using Tensors = std::function<std::vector<at::Tensor>()>;

  /// On the thread that made the value, before any other sees it.
  void record();

  /// Makes this thread's streams wait. Thread-safe. `tensors` lists those in the value, is called
  /// only for a change of stream, once, and may throw if it cannot tell.
  void wait(const Tensors& tensors);

 private:
  std::vector<StreamEvent> produced_;
  Mutex mutex_;
  std::vector<c10::Stream> consumers_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
