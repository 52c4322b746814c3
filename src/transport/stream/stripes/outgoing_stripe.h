#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "transport/page_pool.h"
#include "transport/stream/record.h"
#include "transport/stream/stream.h"

namespace gradwire {

/// A part of a striped blob, from its sending until its acknowledgement. Its bytes start out in the
/// sender's memory, and the sender calls `keep` or `drop` before that memory changes. Thread-safe.
class Piece {
 public:
  Piece(const PieceHeader& header, std::string_view bytes) : header_(header), bytes_(bytes) {}

  const PieceHeader& header() const { return header_; }

  /// Copies the bytes, unless they are copied or dropped already. Tells whether it did.
  bool keep(PagePool& pages);
  void drop();
  /// Gives the bytes up, as a copy. Empty if they were dropped.
  Blob take(PagePool& pages);

  /// Writes the header and the bytes, but for the first `written` of them, as Stream::write does.
  size_t write(Stream& stream, size_t written);

  /// Whether it still waits for a stripe.
  std::atomic<bool> is_queued = true;

 private:
  const PieceHeader header_;

  Mutex mutex_;
  std::string_view bytes_ GUARDED_BY(mutex_);
  Blob copy_ GUARDED_BY(mutex_);
};

/// The sending end of one stripe, which holds its pieces until they are acknowledged. A position
/// counts the bytes of pieces and of their headers. For one thread at a time.
class OutgoingStripe {
 public:
  OutgoingStripe(std::shared_ptr<Stream> connection, size_t window)
      : connection_(std::move(connection)), window_(window) {}

  /// Any thread may call it.
  int socket() const { return connection_->socket(); }

  /// Tells whether the peer has read more.
  bool read_acknowledgements();
  /// Whether all that it was given has left.
  bool flush();
  bool is_window_full() const { return written_ - acknowledged_ >= window_; }
  bool has_pieces() const { return !pieces_.empty(); }
  /// Only after `flush` has succeeded.
  void add(std::shared_ptr<Piece> piece);

  /// The pieces that a peer lacks which has read up to `position`.
  std::vector<std::shared_ptr<Piece>> missing_at(uint64_t position);

 private:
  struct Sent {
    std::shared_ptr<Piece> piece;
    uint64_t start;
    uint64_t end;
  };

  void note_acknowledged(uint64_t position);

  const std::shared_ptr<Stream> connection_;
  const size_t window_;
  std::deque<Sent> pieces_;
  uint64_t written_ = 0;
  uint64_t acknowledged_ = 0;
  std::array<char, sizeof(uint64_t)> acknowledgement_{};
  size_t acknowledgement_filled_ = 0;
};

}  // namespace gradwire
