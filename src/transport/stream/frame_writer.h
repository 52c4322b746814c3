#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/link.h"
#include "transport/stream/record.h"
#include "transport/stream/stream.h"

namespace gradwire {

/// The send queue of a stream. It encodes frames as records, and writes small ones ahead of the
/// chunks of large ones. Not thread-safe.
class FrameWriter {
 public:
  /// A piece of a large blob. `bytes` starts out in the sender's memory; the sender must see it
  /// written, or point it at a `copy`, before that memory changes.
  struct Chunk {
    std::string_view bytes;
    Blob copy = {};
    bool finished = false;
    /// If not 0, this only holds the place of so many bytes that `fill` has yet to bring.
    size_t awaited = 0;
  };
  using Chunks = std::vector<std::shared_ptr<Chunk>>;

  /// kBlocked waits for room in the stream, and kStarved for `fill`.
  enum class Progress : uint8_t { kDone, kMore, kBlocked, kStarved };

  /// `places` holds BlobEntry::place for each blob. Returns the frame's chunks; for a frame with
  /// sources, one for each chunked blob, which awaits it. No inline blob may have a source. Queues
  /// nothing if it throws.
  Chunks add(FrameView frame, std::span<const uint64_t> places,
             RecordHeader::Kind kind = RecordHeader::Kind::kFrame);

  /// Queues the next bytes that `place` awaits, and returns their chunks.
  Chunks fill(const std::shared_ptr<Chunk>& place, std::string_view bytes);

  /// Writes the small frames and at most one chunk, so that the caller can let others in.
  Progress write_some(Stream& stream);

  /// Drops all but the record that is half written, and queues the last record, with `reason`.
  /// Keeps nothing of a sender's memory. Without the memory for that, it is `clear`.
  void close(std::string_view reason);

  /// Drops everything unwritten.
  void clear();

 private:
  Chunks append(FrameView frame, std::span<const uint64_t> places, RecordHeader::Kind kind);
  void find_next_record();
  bool write_records(Stream& stream);
  bool write_chunk(Stream& stream);

  std::string records_;
  size_t records_written_ = 0;
  size_t next_record_ = 0;  // where some record starts in `records_`, or its end
  std::deque<std::shared_ptr<Chunk>> chunks_;
  size_t chunk_written_ = 0;  // of the first chunk, its header included
};

}  // namespace gradwire
