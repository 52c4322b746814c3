#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/ids.h"
#include "os/event_loop.h"
#include "transport/blob.h"

namespace gradwire::ucx {

/// The interface for bulk transfers from one worker's memory to another's. It has a thread of its
/// own, since connecting, registering and copying would keep the I/O thread from showing that the
/// worker is alive. Thread-safe: every operation is only queued for that thread, and they start in
/// order.
class Fabric {
 public:
  /// The buffer of one send or receive. The two match by `number`, which is below kNumbers.
  struct Piece {
    uint64_t number = 0;
    std::span<char> bytes;
    DeviceId device = kHostMemory;
  };
  static constexpr uint64_t kNumbers = uint64_t{1} << 44;

  /// Called at most once, on the fabric's thread; `error` is empty on success. It is kept for as
  /// long as this process may touch the bytes, so it can own them. After an error, the peer may
  /// yet.
  using Done = std::function<void(const std::string& error)>;

  /// Called once, on the fabric's thread, with one of the two empty.
  using Addressed = std::function<void(const std::string& address, const std::string& error)>;

  /// Loads and starts UCX, for a worker that advertises the numeric address `host`. Throws an Error
  /// that says why it cannot.
  static std::unique_ptr<Fabric> open(const std::string& host);
  /// Whether the build found UCX. If not, `open` throws.
  static bool is_built();
  virtual ~Fabric() = default;

  /// What UCX warned of when it started.
  virtual std::vector<std::string> warnings() const = 0;
  /// The same for two fabrics that might talk through shared memory. Empty if this one cannot.
  virtual std::string machine() const = 0;
  /// Whether pieces may lie on `device`.
  virtual bool reaches(DeviceId device) const = 0;
  virtual EventLoop& loop() = 0;

  /// Comes before anything else about `peer`, and finds the address that it is to connect to.
  virtual void expect(PeerId peer, std::string machine, Addressed addressed) = 0;
  /// `failed` is told if the connection cannot be made, or breaks.
  virtual void connect(PeerId peer, std::string address, Done failed) = 0;
  virtual void send(PeerId self, PeerId to, Piece piece, Done done) = 0;
  virtual void receive(PeerId from, Piece piece, Done done) = 0;
  /// Fails what is under way, without waiting for the peer.
  virtual void disconnect(PeerId peer) = 0;

  /// Joins the thread. Later operations are dropped.
  virtual void stop() = 0;
};

}  // namespace gradwire::ucx
