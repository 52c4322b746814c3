#include "transport/frame_writer.h"

#include <algorithm>

#include "base/limits.h"

namespace gradwire {
namespace {

constexpr size_t kChunkBytes = 512 * limits::kKiB;
constexpr size_t kKeptBufferBytes = 2 * limits::kMiB;

template <class Record>
std::string_view bytes_of(const Record& record) {
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

void split(std::string_view bytes, FrameWriter::Chunks& into) {
  for (size_t start = 0; start < bytes.size(); start += kChunkBytes) {
    into.push_back(
        std::make_shared<FrameWriter::Chunk>(FrameWriter::Chunk{bytes.substr(start, kChunkBytes)}));
  }
}

}  // namespace

FrameWriter::Chunks FrameWriter::add(FrameView frame, std::span<const uint64_t> places) {
  records_.append(bytes_of(RecordHeader{
      RecordHeader::Kind::kFrame, static_cast<uint32_t>(frame.blobs.size()), frame.head.size()}));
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
      records_.erase(0, std::exchange(records_written_, 0));
    }
    return false;
  }
  records_.clear();
  records_written_ = 0;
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

void FrameWriter::clear() {
  for (const auto& chunk : chunks_) *chunk = {.bytes = {}, .finished = true};
  *this = {};
}

}  // namespace gradwire
