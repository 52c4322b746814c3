#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/link.h"
#include "transport/record.h"
#include "transport/stream.h"

namespace gradwire {

/// Queues frames and writes them to a stream, small ones ahead of the chunks of large ones.
class FrameWriter {
 public:
  /// A piece of a large blob. `bytes` starts out in the sender's memory; the sender must see it
  /// written, or point it at a `copy`, before that memory changes.
  struct Chunk {
    std::string_view bytes;
    Blob copy = {};
    bool finished = false;
  };
  using Chunks = std::vector<std::shared_ptr<Chunk>>;

  enum class Progress : uint8_t { kDone, kMore, kBlocked };

  /// `places` holds BlobEntry::place for each blob. Returns the frame's chunks.
  Chunks add(FrameView frame, std::span<const uint64_t> places);

  /// Writes the small frames and at most one chunk, so that the caller can let others in.
  Progress write_some(Stream& stream);

  /// Drops everything unwritten.
  void clear();

 private:
  bool write_records(Stream& stream);
  bool write_chunk(Stream& stream);

  std::string records_;
  size_t records_written_ = 0;
  std::deque<std::shared_ptr<Chunk>> chunks_;
  size_t chunk_written_ = 0;  // of the first chunk, its header included
};

}  // namespace gradwire
