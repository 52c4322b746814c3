#pragma once

#include <optional>
#include <vector>

#include "base/limits.h"
#include "base/mutex.h"
#include "device/streams.h"

namespace gradwire {

/// The resources for copies to and from one accelerator: a stream for each direction, so that
/// copies overlap each other and all computing, and a pool of pinned buffers. Like the device, it
/// belongs to the process and lives as long. Thread-safe.
class Copier {
 public:
  static constexpr size_t kBufferBytes = limits::kMiB;

  /// One pinned buffer, and the copy that is using it. It goes back to the pool when that has
  /// ended.
  class Buffer {
   public:
    explicit Buffer(Copier& copier) : copier_(copier) {}
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer();

    /// These two start a copy, from or to a part of a flat tensor of bytes.
    void download(const at::Tensor& bytes, size_t offset, size_t size);
    void upload(const at::Tensor& bytes, size_t offset, size_t size);

    /// Waits for the copy.
    void wait();
    char* data();

   private:
    const at::Tensor& memory();

    Copier& copier_;
    at::Tensor memory_;
    std::optional<StreamEvent> copied_;
  };

  /// Throws Error if this process has no such device.
  static Copier& of(c10::Device device);

  const c10::Stream downloads;
  const c10::Stream uploads;

 private:
  explicit Copier(c10::Device device);

  Mutex mutex_;
  std::vector<at::Tensor> idle_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
