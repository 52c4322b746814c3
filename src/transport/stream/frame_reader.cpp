#include "transport/stream/frame_reader.h"

#include <cstring>

#include "base/limits.h"
#include "base/printable.h"
#include "base/text.h"

namespace gradwire {
namespace {

/// The head of a record that has one of a fixed layout.
template <class Head>
Head head_of(const Frame& record, const char* complaint) {
  Head head{};
  if (record.head.size() != sizeof head) throw ProtocolError(complaint);
  std::memcpy(&head, record.head.data(), sizeof head);
  return head;
}

}  // namespace

std::string describe_close_by_peer(std::string_view their_reason) {
  if (their_reason == kSelfShutDown) return kPeerShutDown;
  return concat("it closed the link to this worker, reporting \"", printable(their_reason), "\"");
}

std::optional<Frame> FrameReader::next(Stream& stream, uint64_t stop_at) {
  for (;;) {
    if (auto frame = next_striped()) return frame;
    while (!target_.empty()) {
      const size_t size = bytes_read_ < stop_at ? stream.read(target_) : 0;
      if (size == 0) return std::nullopt;
      bytes_read_ += size;
      target_ = target_.subspan(size);
    }
    if (auto frame = advance(stream)) return frame;
  }
}

/// Called when `target_` is full.
std::optional<Frame> FrameReader::advance(Stream& stream) {
  switch (part_) {
    case Part::kHeader:
      header_.kind == RecordHeader::Kind::kChunk ? begin_chunk() : begin_frame();
      break;
    case Part::kEntries:
      make_blobs(stream);
      break;
    case Part::kBody:
      while (next_entry_ < entries_.size() && entries_[next_entry_].place != BlobEntry::kInline) {
        ++next_entry_;
      }
      if (next_entry_ == entries_.size()) return end_frame();
      target_ = {frame_.blobs[next_entry_].data(), frame_.blobs[next_entry_].size()};
      ++next_entry_;
      break;
    case Part::kChunk:
      return end_chunk();
  }
  return std::nullopt;
}

void FrameReader::begin_frame() {
  if (header_.kind < RecordHeader::Kind::kFrame ||
      header_.kind > RecordHeader::Kind::kStripeEnded) {
    throw ProtocolError("an unknown record");
  }
  if (header_.size > limits::kHeadBytes) throw ProtocolError("its head is too large");
  if (header_.blob_count > limits::kBlobs) throw ProtocolError("it has too many parts");
  allocate_for_message([&] { entries_.resize(header_.blob_count); });
  part_ = Part::kEntries;
  target_ = {reinterpret_cast<char*>(entries_.data()), entries_.size() * sizeof(BlobEntry)};
}

void FrameReader::make_blobs(Stream& stream) {
  uint64_t room = limits::kMessageBytes;
  for (const BlobEntry& entry : entries_) {
    if (entry.size > room) throw ProtocolError("it is too large");
    if (entry.size == 0 && entry.place != BlobEntry::kInline) throw ProtocolError("an empty part");
    room -= entry.size;
  }
  allocate_for_message([&] {
    frame_.blobs.reserve(entries_.size());
    frame_.head.resize(header_.size);
  });
  for (const BlobEntry& entry : entries_) {
    if (entry.place == BlobEntry::kInline || entry.place == BlobEntry::kChunked) {
      frame_.blobs.push_back(allocate_for_message([&] { return pages_.allocate(entry.size); }));
    } else if (entry.place == BlobEntry::kStriped) {
      frame_.blobs.emplace_back();
    } else {
      frame_.blobs.push_back(stream.read_block(entry.place, entry.size).value_or(Blob()));
    }
  }
  next_entry_ = 0;
  part_ = Part::kBody;
  target_ = frame_.head;
}

std::optional<Frame> FrameReader::end_frame() {
  expect_header();
  std::shared_ptr<Incomplete> record;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const BlobEntry& entry = entries_[i];
    const Blob& blob = frame_.blobs[i];
    if (entry.place != BlobEntry::kChunked && blob.size() == entry.size) continue;
    if (!record) record = std::make_shared<Incomplete>(Incomplete{header_.kind, {}});
    ++record->awaited_blobs;
    if (entry.place == BlobEntry::kChunked) {
      gaps_.push_back({record, {blob.data(), blob.size()}});
    } else if (entry.place == BlobEntry::kStriped) {
      striped_.emplace(striped_count_++, AwaitedBlob{record, i, entry.size});
    } else if (header_.kind == RecordHeader::Kind::kFrame &&
               unmapped_.try_emplace(entry.place, AwaitedBlob{record, i, entry.size}).second) {
      resends_.push_back({RecordHeader::Kind::kResendRequest, entry});
    } else {
      throw ProtocolError("a block that cannot be resent");
    }
  }
  if (!record) return complete(header_.kind, std::exchange(frame_, {}));
  record->frame = std::exchange(frame_, {});
  return std::nullopt;
}

void FrameReader::begin_chunk() {
  if (gaps_.empty() || header_.size > gaps_.front().bytes.size()) {
    throw ProtocolError("a chunk that belongs to nothing");
  }
  std::span<char>& gap = gaps_.front().bytes;
  part_ = Part::kChunk;
  target_ = gap.first(header_.size);
  gap = gap.subspan(header_.size);
}

std::optional<Frame> FrameReader::end_chunk() {
  expect_header();
  if (!gaps_.front().bytes.empty()) return std::nullopt;
  const std::shared_ptr<Incomplete> record = std::move(gaps_.front().record);
  gaps_.pop_front();
  return note_blob(*record);
}

std::optional<Frame> FrameReader::next_striped() {
  while (!striped_.empty()) {
    auto whole = reassembly_.take_whole(striped_count_);
    if (!whole) break;
    const auto awaited = striped_.extract(whole->first);
    if (!awaited || whole->second.size() != awaited.mapped().size) {
      throw ProtocolError("pieces that belong to nothing");
    }
    if (auto frame = fill(awaited.mapped(), std::move(whole->second))) return frame;
  }
  return std::nullopt;
}

std::optional<Frame> FrameReader::fill(const AwaitedBlob& place, Blob blob) {
  place.record->frame.blobs[place.index] = std::move(blob);
  return note_blob(*place.record);
}

std::optional<Frame> FrameReader::note_blob(Incomplete& record) {
  if (--record.awaited_blobs > 0) return std::nullopt;
  return complete(record.kind, std::move(record.frame));
}

/// Acts on a whole record, and returns the frame that is now ready for the listener, if any.
std::optional<Frame> FrameReader::complete(RecordHeader::Kind kind, Frame frame) {
  if (kind == RecordHeader::Kind::kFrame) return frame;
  if (kind == RecordHeader::Kind::kClose) throw ClosedByPeer(describe_close_by_peer(frame.head));
  if (kind == RecordHeader::Kind::kPiece) {
    note_piece(frame);
    return std::nullopt;
  }
  if (kind == RecordHeader::Kind::kEndStripe || kind == RecordHeader::Kind::kStripeEnded) {
    stripe_notices_.push_back({kind, head_of<StripeEnd>(frame, "a record that names no stripe")});
    return std::nullopt;
  }
  const auto entry = head_of<BlobEntry>(frame, "a record that names no block");
  if (kind == RecordHeader::Kind::kResendRequest) {
    resends_.push_back({RecordHeader::Kind::kResend, entry});
    return std::nullopt;
  }
  const auto requested = unmapped_.extract(entry.place);
  if (!requested || frame.blobs.size() != 1 || frame.blobs[0].size() != requested.mapped().size) {
    throw ProtocolError("a block that was not asked for");
  }
  return fill(requested.mapped(), std::move(frame.blobs[0]));
}

void FrameReader::note_piece(const Frame& record) {
  const auto piece = head_of<PieceHeader>(record, "a record that names no piece");
  if (record.blobs.size() != 1 || record.blobs[0].size() != piece.size) {
    throw ProtocolError("a piece without its bytes");
  }
  record.blobs[0].view().copy(reassembly_.begin(piece).data(), piece.size);
  reassembly_.finish(piece);
}

void FrameReader::expect_header() {
  part_ = Part::kHeader;
  target_ = {reinterpret_cast<char*>(&header_), sizeof header_};
}

}  // namespace gradwire
