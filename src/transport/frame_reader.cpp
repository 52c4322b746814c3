#include "transport/frame_reader.h"

#include "base/limits.h"

namespace gradwire {

std::optional<Frame> FrameReader::next(Stream& stream, uint64_t stop_at) {
  for (;;) {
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
  if (header_.kind != RecordHeader::Kind::kFrame) throw ProtocolError("an unknown record");
  if (header_.size > limits::kHeadBytes) throw ProtocolError("its head is too large");
  if (header_.blob_count > limits::kBlobs) throw ProtocolError("it has too many parts");
  entries_.resize(header_.blob_count);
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
  frame_.blobs.reserve(entries_.size());
  for (const BlobEntry& entry : entries_) {
    const bool streamed = entry.place == BlobEntry::kInline || entry.place == BlobEntry::kChunked;
    frame_.blobs.push_back(streamed ? pages_.allocate(entry.size)
                                    : stream.borrow(entry.place, entry.size));
  }
  frame_.head.resize(header_.size);
  next_entry_ = 0;
  part_ = Part::kBody;
  target_ = frame_.head;
}

std::optional<Frame> FrameReader::end_frame() {
  expect_header();
  Incomplete* waiting = nullptr;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].place != BlobEntry::kChunked) continue;
    if (waiting == nullptr) waiting = &incomplete_.emplace_back();
    waiting->gaps.emplace_back(frame_.blobs[i].data(), frame_.blobs[i].size());
  }
  if (waiting == nullptr) return std::exchange(frame_, {});
  waiting->frame = std::exchange(frame_, {});
  return std::nullopt;
}

void FrameReader::begin_chunk() {
  if (incomplete_.empty() || header_.size > incomplete_.front().gaps.front().size()) {
    throw ProtocolError("a chunk that belongs to nothing");
  }
  std::span<char>& gap = incomplete_.front().gaps.front();
  part_ = Part::kChunk;
  target_ = gap.first(header_.size);
  gap = gap.subspan(header_.size);
}

std::optional<Frame> FrameReader::end_chunk() {
  expect_header();
  Incomplete& oldest = incomplete_.front();
  if (oldest.gaps.front().empty()) oldest.gaps.pop_front();
  if (!oldest.gaps.empty()) return std::nullopt;
  Frame frame = std::move(oldest.frame);
  incomplete_.pop_front();
  return frame;
}

void FrameReader::expect_header() {
  part_ = Part::kHeader;
  target_ = {reinterpret_cast<char*>(&header_), sizeof header_};
}

}  // namespace gradwire
