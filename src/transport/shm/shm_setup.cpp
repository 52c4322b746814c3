#include "transport/shm/shm_setup.h"

#include <array>

#include "os/descriptor_passing.h"
#include "transport/shm/shm_stream.h"

namespace gradwire {

ShmSetup::ShmSetup(const Doorbell& doorbell, int socket, bool dialer)
    : doorbell_(doorbell), socket_(socket), dialer_(dialer) {
  if (dialer_) send_memory();
}

bool ShmSetup::advance() {
  if (!peer_doorbell_) {
    if (!receive_memory()) return false;
    if (!dialer_) send_memory();
  }
  std::array<char, 1> byte{};
  if (!dialer_) return receive_descriptors(socket_, byte).has_value();
  if (!send_descriptors(socket_, {byte.data(), byte.size()}, {})) {
    throw IoError("it is not reading");
  }
  return true;
}

std::shared_ptr<Stream> ShmSetup::into_stream(Descriptor socket, PeerId self) {
  return std::make_shared<ShmStream>(std::move(socket), std::move(*outgoing_),
                                     std::move(*incoming_), std::move(*peer_doorbell_), self);
}

void ShmSetup::send_memory() const {
  const std::array descriptors{outgoing_memory_.get(), doorbell_.memory(), doorbell_.signal()};
  if (!send_descriptors(socket_, "m", descriptors)) throw IoError("it is not reading");
}

bool ShmSetup::receive_memory() {
  std::array<char, 1> byte{};
  auto received = receive_descriptors(socket_, byte);
  if (!received) return false;
  if (received->size() != 3) throw IoError("this process ran out of file descriptors");
  outgoing_.emplace(outgoing_memory_);
  incoming_.emplace((*received)[0]);
  peer_doorbell_.emplace((*received)[1], std::move((*received)[2]));
  return true;
}

}  // namespace gradwire
