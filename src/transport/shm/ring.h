#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/limits.h"
#include "os/mapping.h"

namespace gradwire {

/// A single-producer, single-consumer ring buffer in shared memory. Each end has its own Ring
/// object.
class Ring {
 public:
  static Descriptor create_memory();
  explicit Ring(const Descriptor& memory);

  /// The writer's end. When it takes less than it was given, the reader will report room.
  size_t write(std::string_view bytes);

  /// The reader's end. Sets `made_room` if the writer asked to be told.
  size_t read(std::span<char> into, bool& made_room);

 private:
  static constexpr size_t kCapacity = 512 * limits::kKiB;

  struct Shared {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> read;
    alignas(128) std::atomic<bool> writer_waits;
  };
  Shared& shared() const { return *reinterpret_cast<Shared*>(memory_.data()); }
  char* bytes() const { return memory_.data() + sizeof(Shared); }
  size_t used() const;

  Mapping memory_;
  // One of these is this end's own count, the other the peer's as last seen.
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  uint64_t read_reported_ = 0;
};

}  // namespace gradwire
