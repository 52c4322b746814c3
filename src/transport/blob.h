#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

namespace gradwire {

/// A device in torch's numbering: its type in the high byte, its index in the low one.
using DeviceId = uint16_t;
inline constexpr DeviceId kHostMemory = 0;

/// An owned buffer of received bytes, aligned for any tensor. A blob may be dropped on any thread,
/// and may outlive its link and its worker.
class Blob {
 public:
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  Blob() = default;
  Blob(char* data, size_t size, Owner owner, DeviceId device = kHostMemory)
      : data_(data), size_(size), owner_(std::move(owner)), device_(device) {}

  /// From the heap, uninitialised.
  static Blob allocate(size_t size);

  template <class T>
  static Owner own(std::unique_ptr<T> object) {
    return {object.release(), [](void* pointer) { delete static_cast<T*>(pointer); }};
  }

  char* data() const { return data_; }
  size_t size() const { return size_; }
  std::string_view view() const { return {data_, size_}; }
  /// Whose memory `data` points into.
  DeviceId device() const { return device_; }

  /// Hands the memory over, to a tensor's storage.
  Owner release() && { return std::move(owner_); }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
  Owner owner_{nullptr, nullptr};
  DeviceId device_ = kHostMemory;
};

}  // namespace gradwire
