#include "transport/shm/doorbell.h"

#include <sys/eventfd.h>

namespace gradwire {

Doorbell::Doorbell()
    : memory_(create_shared_memory(sizeof(Shared))), page_(Mapping::shared(memory_)) {
  signal_ = Descriptor::open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
  if (!signal_) throw_errno("cannot create an eventfd");
}

Doorbell::Doorbell(const Descriptor& memory, Descriptor signal)
    : signal_(std::move(signal)), page_(Mapping::shared(memory)) {
  if (page_.size() != sizeof(Shared)) throw IoError("the peer's doorbell has the wrong size");
}

void Doorbell::ring(PeerId ringer) {
  const uint64_t bit = uint64_t{1} << slot_of(ringer);
  const bool already_rung = (shared().rung.fetch_or(bit) & bit) != 0;
  if (!already_rung && shared().listeners.load() == 0) eventfd_write(signal_.get(), 1);
}

uint64_t Doorbell::take() {
  return shared().rung.load() == 0 ? 0 : shared().rung.exchange(0);
}

void Doorbell::clear_signal() {
  eventfd_t count = 0;
  eventfd_read(signal_.get(), &count);
}

void Doorbell::add_listener() {
  ++shared().listeners;
}

void Doorbell::remove_listener() {
  --shared().listeners;
}

}  // namespace gradwire
