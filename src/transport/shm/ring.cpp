#include "transport/shm/ring.h"

#include <algorithm>

#include "base/bytes.h"

namespace gradwire {

Descriptor Ring::create_memory() {
  return create_shared_memory(sizeof(Shared) + kCapacity);
}

Ring::Ring(const Descriptor& memory) : memory_(Mapping::shared(memory)) {
  if (memory_.size() != sizeof(Shared) + kCapacity) throw IoError("a ring has the wrong size");
}

size_t Ring::used() const {
  if (written_ - read_ > kCapacity) throw ProtocolError("a ring's counters are impossible");
  return written_ - read_;
}

size_t Ring::write(std::string_view data) {
  if (kCapacity - used() < data.size()) read_ = shared().read.load();
  if (kCapacity - used() < data.size()) {
    shared().writer_waits.store(true);
    read_ = shared().read.load();  // the reader may have moved before it could see the flag
  }
  const size_t size = std::min(data.size(), kCapacity - used());
  const size_t offset = written_ % kCapacity;
  const size_t before_wrap = std::min(size, kCapacity - offset);
  std::copy_n(data.begin(), before_wrap, bytes() + offset);
  std::copy_n(data.begin() + before_wrap, size - before_wrap, bytes());
  written_ += size;
  shared().written.store(written_, std::memory_order_release);
  return size;
}

size_t Ring::read(std::span<char> into, bool& made_room) {
  if (used() < into.size()) written_ = shared().written.load(std::memory_order_acquire);
  const size_t size = std::min(into.size(), used());
  const size_t offset = read_ % kCapacity;
  const size_t before_wrap = std::min(size, kCapacity - offset);
  std::copy_n(bytes() + offset, before_wrap, into.begin());
  std::copy_n(bytes(), size - before_wrap, into.data() + before_wrap);
  read_ += size;
  // A writer waits only on a full ring, so it is enough to report room in quarters.
  if (read_ - read_reported_ >= kCapacity / 4) {
    read_reported_ = read_;
    shared().read.store(read_);
    made_room = shared().writer_waits.exchange(false);
  }
  return size;
}

}  // namespace gradwire
