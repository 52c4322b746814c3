#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "base/spinner.h"
#include "transport/shm/doorbell.h"
#include "transport/stream/stream_link.h"

namespace gradwire {

/// The poller of a worker's shared-memory links: owns its doorbell, and services the links whose
/// peers have rung it. It is to rings what SocketSet is to sockets.
class DoorbellPoller final : public Poller {
 public:
  const Doorbell& doorbell() const { return doorbell_; }

  /// These four are for the I/O thread.
  void start(EventLoop& loop);
  void stop();
  void add(const std::shared_ptr<StreamLink>& link);
  void remove(const StreamLink& link);

  void begin_polling() override { doorbell_.add_listener(); }
  void end_polling() override;
  bool poll() override;

 private:
  using Links = std::vector<std::shared_ptr<StreamLink>>;

  void watch();
  void edit_slot(PeerId peer, const std::function<void(Links&)>& edit);

  Doorbell doorbell_;
  std::optional<EventLoop::Watch> watch_;  // the I/O thread's

  Mutex mutex_;
  std::array<std::shared_ptr<const Links>, Doorbell::kSlots> slots_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
