#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "transport/link.h"
#include "transport/page_pool.h"
#include "transport/record.h"
#include "transport/stream.h"

namespace gradwire {

/// Puts frames together from a stream, reading each blob straight into its final memory.
class FrameReader {
 public:
  explicit FrameReader(PagePool& pages) : pages_(pages) {}
  FrameReader(const FrameReader&) = delete;
  FrameReader& operator=(const FrameReader&) = delete;

  /// The next whole frame. Nothing when the stream has no more for now, or when `bytes_read` has
  /// reached `stop_at`. Throws ProtocolError and what the stream throws.
  std::optional<Frame> next(Stream& stream, uint64_t stop_at);

  uint64_t bytes_read() const { return bytes_read_; }

 private:
  enum class Part : uint8_t { kHeader, kEntries, kBody, kChunk };

  struct Incomplete {
    Frame frame;
    std::deque<std::span<char>> gaps;
  };

  std::optional<Frame> advance(Stream& stream);
  void begin_frame();
  void begin_chunk();
  void make_blobs(Stream& stream);
  std::optional<Frame> end_frame();
  std::optional<Frame> end_chunk();
  void expect_header();

  PagePool& pages_;
  uint64_t bytes_read_ = 0;
  RecordHeader header_{};
  Part part_ = Part::kHeader;
  /// Where the next bytes go.
  std::span<char> target_{reinterpret_cast<char*>(&header_), sizeof header_};
  std::vector<BlobEntry> entries_;
  size_t next_entry_ = 0;
  Frame frame_;
  std::deque<Incomplete> incomplete_;
};

}  // namespace gradwire
