#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "transport/stream/stream.h"

namespace gradwire {

/// One unbroken Stream over a series of connections. It keeps the bytes that it has written until
/// the peer acknowledges them, and writes them again from where the peer stopped reading.
/// While it has no working connection, it reads nothing and has no room.
class ResumableStream final : public Stream {
 public:
  /// The most bytes that wait for an acknowledgement, apart from one segment.
  static constexpr size_t kWindow = size_t{16} << 20;

  /// These run on the thread that reads, and must not use the stream.
  struct Callbacks {
    /// Once for each connection, after its last byte.
    std::function<void(const std::string& reason)> broken;
    /// There is something to flush, or room that the socket will not announce.
    std::function<void()> writable;
  };

  ResumableStream(std::shared_ptr<Stream> connection, Callbacks callbacks, size_t window = kWindow);

  /// Goes on over `connection`, and drops the one before with whatever that still holds.
  void resume(std::shared_ptr<Stream> connection);

  /// Whether its newest connection has broken.
  bool is_broken();

  size_t read(std::span<char> into) override;
  size_t write(std::string_view first, std::string_view second) override;
  bool flush() override;
  bool waits_for_socket() const override { return waits_for_socket_; }
  void prepare_to_close() override;
  std::string_view kind() const override { return kind_; }
  int socket() const override { return socket_; }
  void trim() override;

  /// The bytes that are kept for resending.
  size_t kept_bytes();

 private:
  /// Comes before the data of each segment. A position counts these too.
  struct [[gnu::packed]] SegmentHeader {
    uint32_t size;
    uint64_t acknowledged;
  };
  struct Buffer {
    uint64_t position;
    std::string bytes;
  };

  size_t read_segments(std::span<char> into) REQUIRES(read_mutex_);
  void note_start(uint64_t position) REQUIRES(read_mutex_);
  void note_acknowledged(uint64_t position);
  void note_received(size_t count) REQUIRES(read_mutex_);
  bool send_acknowledgement();

  bool has_room() REQUIRES(write_mutex_);
  void append_segment(std::string_view first, std::string_view second) REQUIRES(write_mutex_);
  bool send() REQUIRES(write_mutex_);
  bool send_to_connection() REQUIRES(write_mutex_);
  void drop_acknowledged() REQUIRES(write_mutex_);

  const Callbacks callbacks_;
  const size_t window_;
  const std::string_view kind_;
  std::atomic<int> socket_;
  std::atomic<bool> waits_for_socket_ = true;
  /// Whether the reader must call `writable` at the next acknowledgement.
  std::atomic<bool> waits_for_window_ = false;

  // Positions in the incoming bytes: read, and acknowledged to the peer.
  std::atomic<uint64_t> received_ = 0;
  std::atomic<uint64_t> reported_ = 0;
  // And in the outgoing ones: queued, and acknowledged by the peer.
  std::atomic<uint64_t> written_ = 0;
  std::atomic<uint64_t> acknowledged_ = 0;

  Mutex read_mutex_;  // taken before `write_mutex_`
  /// Null once it has broken.
  std::shared_ptr<Stream> incoming_ GUARDED_BY(read_mutex_);
  /// A connection begins with the position up to which its writer has read.
  bool has_start_ GUARDED_BY(read_mutex_) = false;
  std::array<char, sizeof(uint64_t)> start_ GUARDED_BY(read_mutex_){};
  size_t start_filled_ GUARDED_BY(read_mutex_) = 0;
  SegmentHeader header_ GUARDED_BY(read_mutex_){};
  size_t header_filled_ GUARDED_BY(read_mutex_) = 0;
  size_t segment_left_ GUARDED_BY(read_mutex_) = 0;
  uint64_t next_report_ GUARDED_BY(read_mutex_) = 0;

  Mutex write_mutex_;
  std::shared_ptr<Stream> outgoing_ GUARDED_BY(write_mutex_);
  std::string unsent_start_ GUARDED_BY(write_mutex_);
  /// Whether the peer has yet to say from where to resend.
  bool awaits_start_ GUARDED_BY(write_mutex_) = false;
  bool has_write_failed_ GUARDED_BY(write_mutex_) = false;
  bool is_closing_ GUARDED_BY(write_mutex_) = false;
  uint64_t sent_ GUARDED_BY(write_mutex_) = 0;
  std::deque<Buffer> buffers_ GUARDED_BY(write_mutex_);
  std::vector<std::string> spare_ GUARDED_BY(write_mutex_);
};

}  // namespace gradwire
