#include "transport/stream/stripes/outgoing_stripe.h"

#include <algorithm>
#include <bit>

namespace gradwire {

bool Piece::keep(PagePool& pages) {
  const MutexLock lock(mutex_);
  if (bytes_.empty() || bytes_.data() == copy_.data()) return false;
  copy_ = pages.allocate(bytes_.size());
  bytes_.copy(copy_.data(), copy_.size());
  bytes_ = copy_.view();
  return true;
}

void Piece::drop() {
  const MutexLock lock(mutex_);
  bytes_ = {};
  copy_ = {};
}

Blob Piece::take(PagePool& pages) {
  keep(pages);
  const MutexLock lock(mutex_);
  bytes_ = {};
  return std::exchange(copy_, {});
}

size_t Piece::write(Stream& stream, size_t written) {
  const MutexLock lock(mutex_);
  if (bytes_.empty()) throw Error("a message to it was given up");
  const size_t of_header = std::min(written, sizeof header_);
  return stream.write(bytes_of(header_).substr(of_header), bytes_.substr(written - of_header));
}

bool OutgoingStripe::read_acknowledgements() {
  const uint64_t before = acknowledged_;
  while (const size_t size =
             connection_->read(std::span(acknowledgement_).subspan(acknowledgement_filled_))) {
    if ((acknowledgement_filled_ += size) < acknowledgement_.size()) continue;
    acknowledgement_filled_ = 0;
    note_acknowledged(std::bit_cast<uint64_t>(acknowledgement_));
  }
  return acknowledged_ != before;
}

void OutgoingStripe::note_acknowledged(uint64_t position) {
  if (position < acknowledged_ || position > written_) {
    throw ProtocolError("an acknowledgement of bytes that were never sent");
  }
  acknowledged_ = position;
  for (; !pieces_.empty() && pieces_.front().end <= position; pieces_.pop_front()) {
    pieces_.front().piece->drop();
  }
}

bool OutgoingStripe::flush() {
  while (!pieces_.empty() && written_ < pieces_.back().end) {
    const size_t size = pieces_.back().piece->write(*connection_, written_ - pieces_.back().start);
    if (size == 0) return false;
    written_ += size;
  }
  return connection_->flush();
}

void OutgoingStripe::add(std::shared_ptr<Piece> piece) {
  const uint64_t end = written_ + sizeof(PieceHeader) + piece->header().size;
  pieces_.push_back({std::move(piece), written_, end});
}

std::vector<std::shared_ptr<Piece>> OutgoingStripe::missing_at(uint64_t position) {
  note_acknowledged(position);
  std::vector<std::shared_ptr<Piece>> missing;
  missing.reserve(pieces_.size());
  for (const Sent& sent : pieces_) missing.push_back(sent.piece);
  return missing;
}

}  // namespace gradwire
