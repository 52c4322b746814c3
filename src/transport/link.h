#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "transport/blob.h"
#include "transport/blob_source.h"

namespace gradwire {

/// Changes with anything that an older worker would misread. See docs/internals/protocol.md.
inline constexpr uint32_t kProtocolVersion = 2;

/// The reasons why a link closes when its worker stops: at that end, and at the other.
inline constexpr const char* kSelfShutDown = "this worker has shut down";
inline constexpr const char* kPeerShutDown = "it has shut down";
/// How the reason begins when a link closes because sending has failed at this end.
inline constexpr const char* kCannotQueue = "a message to it could not be queued: ";

/// An outgoing frame, which borrows its bytes.
struct FrameView {
  std::string_view head;
  std::span<const std::string_view> blobs = {};
  /// Empty, or one for each blob. A blob that has a source is not in host memory: its view gives
  /// only its size.
  std::span<BlobSource* const> sources = {};

  BlobSource* source(size_t blob) const { return sources.empty() ? nullptr : sources[blob]; }
};

/// A received message: a head of fields, and blobs of bulk data.
struct Frame {
  std::string head;
  std::vector<Blob> blobs;
};

inline size_t size_of(FrameView frame) {
  size_t size = frame.head.size();
  for (const std::string_view blob : frame.blobs) size += blob.size();
  return size;
}

inline size_t size_of(const Frame& frame) {
  size_t size = frame.head.size();
  for (const Blob& blob : frame.blobs) size += blob.size();
  return size;
}

/// A connection that carries frames between two workers. Thread-safe.
///
/// A frame arrives after every frame *without blobs* that was sent before it. Frames with blobs
/// may be overtaken, so that a small message need not wait behind a large one.
class Link {
 public:
  virtual ~Link() = default;

  /// Has written or copied all of `frame` when it returns, and never waits for the peer.
  /// Does nothing on a closed link, and closes it if a source fails or the frame cannot be queued.
  /// Never calls the listener.
  virtual void send(FrameView frame) = 0;

  /// Delivers what has already arrived, then reports `reason` to the listener, later and once.
  /// The peer's listener gets a reason that quotes it. That too may overtake frames with blobs,
  /// which are then dropped.
  virtual void close(std::string reason) = 0;

  /// Grows whenever anything arrives, a part of a large frame too.
  virtual uint64_t bytes_received() const = 0;

  /// "shm", "tcp", "tls", "shm+ucx", "tcp+ucx", or "connecting".
  virtual std::string_view kind() const = 0;
};

/// One worker's transport, which dials and accepts its links. Thread-safe.
class Network {
 public:
  /// The receiver of a network's events. Its methods must not block, run user code or free a user's
  /// object.
  class Listener {
   public:
    virtual ~Listener() = default;

    /// On the I/O thread, before the link's first frame. False refuses the link.
    virtual bool on_accept(PeerId peer, std::string_view greeting, std::shared_ptr<Link> link) = 0;

    /// On the I/O thread, after `on_accept` has refused a link: the reason to give the dialer.
    virtual std::string why_refused(PeerId /*peer*/) { return "it is not a member of this job"; }

    /// On any thread, one frame of a link at a time. Throwing closes the link.
    virtual void on_frame(PeerId peer, Frame frame) = 0;

    /// On the I/O thread, after the link's last frame.
    virtual void on_closed(PeerId peer, const Link& link, const std::string& reason) = 0;
  };

  virtual ~Network() = default;

  /// What others pass to `connect` to reach this worker. Opaque, and known before `start`.
  virtual std::string address() const = 0;

  /// Starts accepting. Peers get `greeting` with each link that this worker opens.
  virtual void start(PeerId self, std::string greeting, Listener& listener) = 0;

  /// Returns at once. The link keeps frames until it is up, and closes if that fails.
  virtual std::shared_ptr<Link> connect(PeerId peer, const std::string& address) = 0;

  /// Memory like that of a received blob.
  virtual Blob allocate(size_t size) = 0;

  /// Waits briefly for any set-up that is better finished than cut off. Only `stop` and the last
  /// frames may follow.
  virtual void prepare_to_stop() {}

  /// Closes every link, with kPeerShutDown for the peer. The listener is not called again.
  virtual void stop() = 0;
};

}  // namespace gradwire
