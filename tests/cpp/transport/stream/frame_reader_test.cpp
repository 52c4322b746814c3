#include "transport/stream/frame_reader.h"

#include "support/checks.h"
#include "transport/stream/frame_writer.h"

namespace gradwire::test {
namespace {

/// Gives back what was written to it, a few bytes at a time.
struct FragmentingStream final : Stream {
  size_t read(std::span<char> into) override {
    const size_t size = bytes.copy(into.data(), std::min<size_t>(into.size(), 3));
    bytes.erase(0, size);
    return size;
  }
  size_t write(std::string_view first, std::string_view second) override {
    bytes.append(first).append(second);
    return first.size() + second.size();
  }
  std::string_view kind() const override { return "trickle"; }
  int socket() const override { return -1; }

  std::string bytes;
};

class FrameReading : public testing::Test {
 protected:
  template <class... Records>
  testing::AssertionResult refuses(std::string_view why, const Records&... records) {
    FragmentingStream stream;
    (stream.write({reinterpret_cast<const char*>(&records), sizeof records}, {}), ...);
    return throws<ProtocolError>(why, [&] {
      Reassembly fresh(*pages);
      FrameReader(*pages, fresh).next(stream, UINT64_MAX);
    });
  }

  const std::shared_ptr<PagePool> pages = std::make_shared<PagePool>();
};

TEST_F(FrameReading, PutsFramesTogetherFromPiecesWithTheChunkedOneLast) {
  const std::vector<std::string_view> blobs{"in chunks", "inline"};
  FrameWriter writer;
  writer.add({"first", blobs}, std::vector{BlobEntry::kChunked, BlobEntry::kInline});
  writer.add({"second"}, {});
  FragmentingStream stream;
  ASSERT_EQ(writer.write_some(stream), FrameWriter::Progress::kDone);

  Reassembly reassembly(*pages);
  FrameReader reader(*pages, reassembly);
  EXPECT_EQ(reader.next(stream, UINT64_MAX).value().head, "second");
  const Frame first = reader.next(stream, UINT64_MAX).value();
  EXPECT_EQ(first.head, "first");
  EXPECT_EQ(first.blobs.at(0).view(), "in chunks");
  EXPECT_EQ(first.blobs.at(1).view(), "inline");
  EXPECT_FALSE(reader.next(stream, UINT64_MAX));
}

TEST_F(FrameReading, RefusesBadRecords) {
  using Kind = RecordHeader::Kind;
  const RecordHeader one_blob{Kind::kFrame, 1, 0};
  EXPECT_TRUE(refuses("unknown record", RecordHeader{Kind{}, 0, 0}));
  EXPECT_TRUE(refuses("head is too large", RecordHeader{Kind::kFrame, 0, limits::kHeadBytes + 1}));
  EXPECT_TRUE(refuses("too many parts", RecordHeader{Kind::kFrame, UINT32_MAX, 0}));
  EXPECT_TRUE(refuses("too large", one_blob, BlobEntry{UINT64_MAX, BlobEntry::kChunked}));
  EXPECT_TRUE(refuses("no shared memory", one_blob, BlobEntry{1, 7}));
  EXPECT_TRUE(refuses("names no block", RecordHeader{Kind::kResendRequest, 0, 0}));
  EXPECT_TRUE(
      refuses("not asked for", RecordHeader{Kind::kResend, 0, sizeof(BlobEntry)}, BlobEntry{1, 7}));
  EXPECT_TRUE(refuses("belongs to nothing", RecordHeader{Kind::kChunk, 0, 1}));
  EXPECT_TRUE(refuses("belongs to nothing", one_blob, BlobEntry{4, BlobEntry::kChunked},
                      RecordHeader{Kind::kChunk, 0, 5}));
  const RecordHeader piece{Kind::kPiece, 1, sizeof(PieceHeader)};
  const BlobEntry one_byte{1, BlobEntry::kInline};
  EXPECT_TRUE(refuses("names no stripe", RecordHeader{Kind::kStripeEnded, 0, 0}));
  EXPECT_TRUE(refuses("names no piece", RecordHeader{Kind::kPiece, 0, 0}));
  EXPECT_TRUE(refuses("without its bytes", piece, one_byte, PieceHeader{0, 2, 0, 2}, 'x'));
  EXPECT_TRUE(refuses("belong to nothing", one_blob, BlobEntry{4, BlobEntry::kStriped}, piece,
                      one_byte, PieceHeader{0, 1, 0, 1}, 'x'));
}

}  // namespace
}  // namespace gradwire::test
