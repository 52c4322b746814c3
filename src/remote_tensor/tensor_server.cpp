#include "remote_tensor/tensor_server.h"

#include "remote_tensor/driver_session.h"

namespace gradwire {

void TensorServer::serve() {
  peers_.handle(MessageType::kInstructions, [this](PeerId from, Reader& in, Frame& frame) {
    const auto number = in.get<uint64_t>();
    IncomingMessage batch = codec_.receive(from, in, frame);
    if (const auto session = session_of(from)) session->add_batch(number, std::move(batch));
  });
  peers_.handle(MessageType::kTensorTransfer, [this](PeerId from, Reader& in, Frame& frame) {
    const auto driver = in.get<PeerId>();
    const auto id = in.get<uint64_t>();
    using Transfer = DriverSession::Transfer;
    Transfer transfer =
        in.get<bool>() ? Transfer(Failure::read(in)) : Transfer(codec_.receive(from, in, frame));
    if (!peers_.watch(driver)) return;
    if (const auto session = session_of(driver)) session->add_transfer(id, std::move(transfer));
  });
  peers_.on_lost([this](PeerId lost) { on_lost(lost); });
}

std::shared_ptr<DriverSession> TensorServer::session_of(PeerId driver) {
  const MutexLock lock(mutex_);
  if (const auto found = sessions_.find(driver); found != sessions_.end()) return found->second;
  if (peers_.is_lost(driver)) return nullptr;
  return sessions_[driver] = std::make_shared<DriverSession>(env_, peers_, codec_, send_queue_,
                                                             work_tracker_, driver, device_);
}

void TensorServer::on_lost(PeerId lost) {
  MutexLock lock(mutex_);
  auto sessions = sessions_;
  sessions_.erase(lost);
  lock.unlock();
  for (const auto& [driver, session] : sessions) session->note_loss();
  if (!sessions.empty()) env_.discard(std::move(sessions));
}

size_t TensorServer::storages() {
  const MutexLock lock(mutex_);
  size_t count = 0;
  for (const auto& [driver, session] : sessions_) count += session->storages();
  return count;
}

}  // namespace gradwire
