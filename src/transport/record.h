#pragma once

#include <cstdint>

/// How frames lie in a stream.
///
/// A frame record is a RecordHeader, a BlobEntry per blob, the head, and the inline blobs. Chunk
/// records follow later, between other frames, and fill the chunked blobs in the order announced.
namespace gradwire {

struct RecordHeader {
  enum class Kind : uint32_t { kFrame = 1, kChunk = 2 };

  Kind kind;
  uint32_t blob_count;
  uint64_t size;  // of the head, or of the chunk
};

struct BlobEntry {
  static constexpr uint64_t kInline = 0;
  static constexpr uint64_t kChunked = UINT64_MAX;

  uint64_t size;
  uint64_t place;  // one of the above, or a block from Stream::lend
};

}  // namespace gradwire
