#include "transport/stream/frame_writer.h"

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "os/memory_cache.h"

namespace gradwire {
namespace {

constexpr size_t kChunkBytes = 512 * limits::kKiB;
constexpr size_t kKeptBufferBytes = 2 * limits::kMiB;
constexpr size_t kLongestReason = 4 * limits::kKiB;

template <class Record>
Record record_at(const std::string& bytes, size_t offset) {
  Record record{};
  std::memcpy(&record, bytes.data() + offset, sizeof record);
  return record;
}

void split(std::string_view bytes, FrameWriter::Chunks& into) {
  for (size_t start = 0; start < bytes.size(); start += kChunkBytes) {
    into.push_back(
        std::make_shared<FrameWriter::Chunk>(FrameWriter::Chunk{bytes.substr(start, kChunkBytes)}));
  }
}

}  // namespace

FrameWriter::Chunks FrameWriter::add(FrameView frame, std::span<const uint64_t> places,
                                     RecordHeader::Kind kind) {
  return allocate_or_reclaim([&, start = records_.size()] {
    try {
      return append(frame, places, kind);
    } catch (const std::exception&) {
      records_.resize(start);
      throw;
    }
  });
}

FrameWriter::Chunks FrameWriter::append(FrameView frame, std::span<const uint64_t> places,
                                        RecordHeader::Kind kind) {
  records_.append(
      bytes_of(RecordHeader{kind, static_cast<uint32_t>(frame.blobs.size()), frame.head.size()}));
  for (size_t i = 0; i < places.size(); ++i) {
    records_.append(bytes_of(BlobEntry{frame.blobs[i].size(), places[i]}));
  }
  records_.append(frame.head);

  Chunks added;
  for (size_t i = 0; i < places.size(); ++i) {
    const std::string_view blob = frame.blobs[i];
    if (places[i] == BlobEntry::kInline) records_.append(blob);
    if (places[i] != BlobEntry::kChunked) continue;
    if (frame.sources.empty()) {
      split(blob, added);
    } else {
      added.push_back(std::make_shared<Chunk>(Chunk{.bytes = {}, .awaited = blob.size()}));
    }
  }
  if (!added.empty()) chunks_.insert(chunks_.end(), added.begin(), added.end());
  return added;
}

FrameWriter::Chunks FrameWriter::fill(const std::shared_ptr<Chunk>& place, std::string_view bytes) {
  Chunks added;
  if (place->finished) return added;
  split(bytes, added);
  auto position = std::ranges::find(chunks_, place);
  place->awaited -= bytes.size();
  if (place->awaited == 0) position = chunks_.erase(position);
  chunks_.insert(position, added.begin(), added.end());
  return added;
}

FrameWriter::Progress FrameWriter::write_some(Stream& stream) {
  if (chunk_written_ == 0 && !write_records(stream)) return Progress::kBlocked;
  if (!chunks_.empty() && chunks_.front()->awaited > 0) {
    return stream.flush() ? Progress::kStarved : Progress::kBlocked;
  }
  if (!chunks_.empty() && !write_chunk(stream)) return Progress::kBlocked;
  if (!chunks_.empty() || !records_.empty()) return Progress::kMore;
  return stream.flush() ? Progress::kDone : Progress::kBlocked;
}

bool FrameWriter::write_records(Stream& stream) {
  while (records_written_ < records_.size()) {
    const size_t size = stream.write(std::string_view(records_).substr(records_written_), {});
    records_written_ += size;
    if (size > 0) continue;
    if (records_written_ > records_.size() / 2) {
      find_next_record();
      next_record_ -= records_written_;
      records_.erase(0, std::exchange(records_written_, 0));
    }
    return false;
  }
  records_.clear();
  records_written_ = next_record_ = 0;
  if (records_.capacity() > kKeptBufferBytes) records_.shrink_to_fit();
  return true;
}

bool FrameWriter::write_chunk(Stream& stream) {
  Chunk& chunk = *chunks_.front();
  const RecordHeader header{RecordHeader::Kind::kChunk, 0, chunk.bytes.size()};
  while (chunk_written_ < sizeof header + chunk.bytes.size()) {
    const size_t of_header = std::min(chunk_written_, sizeof header);
    const size_t size = stream.write(bytes_of(header).substr(of_header),
                                     chunk.bytes.substr(chunk_written_ - of_header));
    if (size == 0) return false;
    chunk_written_ += size;
  }
  chunk = {.bytes = {}, .finished = true};
  chunks_.pop_front();
  chunk_written_ = 0;
  return true;
}

/// Moves `next_record_` to the first record of which nothing has been written.
void FrameWriter::find_next_record() {
  while (next_record_ < records_written_) {
    const auto header = record_at<RecordHeader>(records_, next_record_);
    size_t body = header.size;
    next_record_ += sizeof header;
    for (uint32_t i = 0; i < header.blob_count; ++i, next_record_ += sizeof(BlobEntry)) {
      const auto entry = record_at<BlobEntry>(records_, next_record_);
      if (entry.place == BlobEntry::kInline) body += entry.size;
    }
    next_record_ += body;
  }
}

void FrameWriter::close(std::string_view reason) {
  find_next_record();
  records_.resize(next_record_);
  try {
    std::deque<std::shared_ptr<Chunk>> kept;
    if (chunk_written_ > 0) {
      Blob copy = Blob::allocate(chunks_.front()->bytes.size());
      chunks_.front()->bytes.copy(copy.data(), copy.size());
      kept.push_back(std::make_shared<Chunk>(Chunk{.bytes = copy.view(), .copy = std::move(copy)}));
    }
    for (const auto& chunk : chunks_) *chunk = {.bytes = {}, .finished = true};
    chunks_.swap(kept);
    add({reason.substr(0, kLongestReason)}, {}, RecordHeader::Kind::kClose);
  } catch (const std::exception&) {
    clear();
  }
}

void FrameWriter::clear() {
  for (const auto& chunk : chunks_) *chunk = {.bytes = {}, .finished = true};
  *this = {};
}

}  // namespace gradwire
