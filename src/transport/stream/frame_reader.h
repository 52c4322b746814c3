#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "transport/link.h"
#include "transport/page_pool.h"
#include "transport/stream/record.h"
#include "transport/stream/stream.h"
#include "transport/stream/stripes/reassembly.h"

namespace gradwire {

/// The error of a link whose peer has closed it and sent the reason.
class ClosedByPeer : public IoError {
 public:
  using IoError::IoError;
};

/// The reason at this end for a link that the peer has closed with `their_reason`.
std::string describe_close_by_peer(std::string_view their_reason);

/// The decoder of a stream's records into frames. It reads each blob straight into its final
/// memory. Not thread-safe.
class FrameReader {
 public:
  FrameReader(PagePool& pages, Reassembly& reassembly) : pages_(pages), reassembly_(reassembly) {}
  FrameReader(const FrameReader&) = delete;
  FrameReader& operator=(const FrameReader&) = delete;

  /// The next whole frame. Nothing when the stream has no more for now, or when `bytes_read` has
  /// reached `stop_at`. Throws ProtocolError, ClosedByPeer and what the stream throws.
  std::optional<Frame> next(Stream& stream, uint64_t stop_at);

  bool awaits_chunks() const { return !gaps_.empty(); }
  uint64_t bytes_read() const { return bytes_read_; }

  /// A record that the link must send, about a shared block that one end could not map.
  struct Resend {
    RecordHeader::Kind kind;  // kResendRequest or kResend
    BlobEntry entry;
  };
  /// Those that have become due since the last call.
  std::vector<Resend> take_resends() { return std::exchange(resends_, {}); }

  /// A record about the end of a stripe.
  struct StripeNotice {
    RecordHeader::Kind kind;  // kEndStripe or kStripeEnded
    StripeEnd end;
  };
  /// Those that have come since the last call.
  std::vector<StripeNotice> take_stripe_notices() { return std::exchange(stripe_notices_, {}); }

 private:
  enum class Part : uint8_t { kHeader, kEntries, kBody, kChunk };

  /// A record that waits for its chunks or pieces, or for blobs to be resent.
  struct Incomplete {
    RecordHeader::Kind kind;
    Frame frame;
    size_t awaited_blobs = 0;
  };
  /// The part of a chunked blob that has yet to arrive.
  struct Gap {
    std::shared_ptr<Incomplete> record;
    std::span<char> bytes;
  };
  /// The place of a blob that comes whole, later.
  struct AwaitedBlob {
    std::shared_ptr<Incomplete> record;
    size_t index;
    size_t size;
  };

  std::optional<Frame> advance(Stream& stream);
  void begin_frame();
  void begin_chunk();
  void make_blobs(Stream& stream);
  std::optional<Frame> end_frame();
  std::optional<Frame> end_chunk();
  std::optional<Frame> next_striped();
  std::optional<Frame> fill(const AwaitedBlob& place, Blob blob);
  std::optional<Frame> note_blob(Incomplete& record);
  std::optional<Frame> complete(RecordHeader::Kind kind, Frame frame);
  void note_piece(const Frame& record);
  void expect_header();

  PagePool& pages_;
  Reassembly& reassembly_;
  uint64_t bytes_read_ = 0;
  RecordHeader header_{};
  Part part_ = Part::kHeader;
  /// Where the next bytes go.
  std::span<char> target_{reinterpret_cast<char*>(&header_), sizeof header_};
  std::vector<BlobEntry> entries_;
  size_t next_entry_ = 0;
  Frame frame_;
  std::deque<Gap> gaps_;
  std::unordered_map<uint64_t, AwaitedBlob> unmapped_;  // by block
  std::vector<Resend> resends_;
  std::unordered_map<uint64_t, AwaitedBlob> striped_;  // by number
  uint64_t striped_count_ = 0;
  std::vector<StripeNotice> stripe_notices_;
};

}  // namespace gradwire
