#pragma once

#include <atomic>
#include <cstdint>

#include "base/ids.h"
#include "os/mapping.h"

namespace gradwire {

/// The wake-up signal of a worker's shared-memory links. It is a shared word with a bit for each
/// peer, so that a spinning thread watches one cache line however many links there are, and an
/// eventfd, which peers write only while no thread spins.
class Doorbell {
 public:
  static constexpr size_t kSlots = 64;
  static size_t slot_of(PeerId ringer) { return ringer % kSlots; }

  /// This worker's own.
  Doorbell();
  /// A peer's, from its `memory` and `signal`.
  Doorbell(const Descriptor& memory, Descriptor signal);

  int memory() const { return memory_.get(); }
  int signal() const { return signal_.get(); }

  void ring(PeerId ringer);

  /// The slots that rang since the last call, as bits.
  uint64_t take();
  void clear_signal();

  void add_listener();
  /// After this, `take` once more: a ring just before it did not write the signal.
  void remove_listener();

 private:
  struct Shared {
    std::atomic<uint64_t> rung;
    std::atomic<uint32_t> listeners;
  };
  Shared& shared() const { return *reinterpret_cast<Shared*>(page_.data()); }

  Descriptor memory_;
  Descriptor signal_;
  Mapping page_;
};

}  // namespace gradwire
