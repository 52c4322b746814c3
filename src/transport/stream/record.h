#pragma once

#include <cstdint>
#include <string_view>

/// The encoding of frames in a stream.
///
/// A frame record is a RecordHeader, a BlobEntry per blob, the head, and the inline blobs. Chunk
/// records follow later, between other frames, and fill the chunked blobs in the order announced.
/// Striped blobs are numbered in the order announced, and filled by pieces.
namespace gradwire {

/// The fixed-size start of every record.
struct RecordHeader {
  /// All but kChunk have the layout of a frame record.
  enum class Kind : uint32_t {
    kFrame = 1,
    kChunk = 2,
    /// The head is a BlobEntry whose block the sender of this record could not map.
    kResendRequest = 3,
    /// The answer: the same head, and the block's bytes as one blob.
    kResend = 4,
    /// The head says why the sender closed the link. Nothing follows.
    kClose = 5,
    /// A piece that no stripe could carry: a PieceHeader, and its bytes as one blob.
    kPiece = 6,
    /// From a stripe's sender. The head is a StripeEnd, without a position.
    kEndStripe = 7,
    /// From a stripe's receiver, asked or not. The head is a StripeEnd.
    kStripeEnded = 8,
  };

  Kind kind;
  uint32_t blob_count;
  uint64_t size;  // of the head, or of the chunk
};

/// The size and the location of one blob of a record.
struct BlobEntry {
  static constexpr uint64_t kInline = 0;
  static constexpr uint64_t kChunked = UINT64_MAX;
  static constexpr uint64_t kStriped = UINT64_MAX - 1;

  uint64_t size;
  uint64_t place;  // one of the above, or a block from Stream::write_block
};

/// Comes before the bytes of each piece of a striped blob.
struct PieceHeader {
  uint64_t blob;
  uint64_t blob_size;
  uint64_t offset;
  uint64_t size;
};

struct StripeEnd {
  uint64_t stripe;
  /// How many of its bytes the receiver has read.
  uint64_t position;
};

template <class Record>
std::string_view bytes_of(const Record& record) {
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

}  // namespace gradwire
