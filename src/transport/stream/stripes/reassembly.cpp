#include "transport/stream/stripes/reassembly.h"

#include "base/bytes.h"

namespace gradwire {

std::span<char> Reassembly::begin(const PieceHeader& piece) {
  if (piece.blob_size > limits::kMessageBytes) throw ProtocolError("it is too large");
  if (piece.size == 0 || piece.size > piece.blob_size ||
      piece.offset > piece.blob_size - piece.size) {
    throw ProtocolError("a piece that lies outside its blob");
  }
  const MutexLock lock(mutex_);
  auto found = partial_.find(piece.blob);
  if (found == partial_.end()) {
    Blob blob = allocate_for_message([&] { return pages_.allocate(piece.blob_size); });
    found = partial_.emplace(piece.blob, Partial{std::move(blob)}).first;
  }
  Partial& partial = found->second;
  if (piece.blob_size != partial.blob.size() || piece.size > piece.blob_size - partial.begun) {
    throw ProtocolError("a piece that does not fit with the others");
  }
  partial.begun += piece.size;
  return {partial.blob.data() + piece.offset, piece.size};
}

bool Reassembly::finish(const PieceHeader& piece) {
  const MutexLock lock(mutex_);
  Partial& partial = partial_.at(piece.blob);
  if ((partial.finished += piece.size) < partial.blob.size()) return false;
  whole_.emplace(piece.blob, std::move(partial.blob));
  partial_.erase(piece.blob);
  return true;
}

void Reassembly::abandon(const PieceHeader& piece) {
  const MutexLock lock(mutex_);
  partial_.at(piece.blob).begun -= piece.size;
}

std::optional<std::pair<uint64_t, Blob>> Reassembly::take_whole(uint64_t limit) {
  const MutexLock lock(mutex_);
  if (whole_.empty() || whole_.begin()->first >= limit) return std::nullopt;
  auto first = whole_.extract(whole_.begin());
  return std::pair(first.key(), std::move(first.mapped()));
}

bool Reassembly::awaits_pieces() {
  const MutexLock lock(mutex_);
  return !partial_.empty();
}

}  // namespace gradwire
