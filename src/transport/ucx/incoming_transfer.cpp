#include "transport/ucx/incoming_transfer.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/mutex.h"
#include "transport/ucx/pages.h"

namespace gradwire::ucx {
namespace {

/// Over some of UCX's transports a sender writes to bare addresses, and closing the connection
/// does not stop it. So the memory is never used again.
void retire(Blob blob) {
  release_pages({blob.data(), blob.size()}, blob.device());
  static auto& mutex = *new Mutex;
  static auto& retired = *new std::vector<Blob>;
  const MutexLock lock(mutex);
  retired.push_back(std::move(blob));
}

}  // namespace

IncomingTransfer::IncomingTransfer(Announce announce)
    : announce_(std::move(announce)), missing_pieces_(announce_.pieces()) {}

IncomingTransfer::~IncomingTransfer() {
  if (missing_pieces_ == 0) return;
  for (Blob& blob : blobs_) retire(std::move(blob));
}

std::vector<Fabric::Piece> IncomingTransfer::prepare(
    const std::function<Blob(const Part&)>& allocate) {
  std::vector<Blob> blobs;
  std::vector<Fabric::Piece> pieces;
  for (const Part& part : announce_.parts) {
    const Blob& blob = blobs.emplace_back(allocate(part));
    for (size_t start = 0; start < blob.size(); start += kPieceBytes) {
      pieces.push_back({announce_.transfer + pieces.size(),
                        {blob.data() + start, std::min(kPieceBytes, blob.size() - start)},
                        blob.device()});
    }
  }
  blobs_ = std::move(blobs);
  return pieces;
}

void IncomingTransfer::note_remainder(Frame remainder) {
  const size_t count = remainder.blobs.size() + announce_.parts.size();
  if (remainder_ || announce_.parts.back().index >= count || count > limits::kBlobs) {
    throw ProtocolError("a frame that does not fit its announcement");
  }
  remainder_ = std::move(remainder);
}

Frame IncomingTransfer::take_frame() {
  Frame frame{std::move(remainder_->head), {}};
  const size_t count = remainder_->blobs.size() + blobs_.size();
  frame.blobs.reserve(count);
  for (size_t index = 0, part = 0; index < count; ++index) {
    const bool is_part = part < blobs_.size() && announce_.parts[part].index == index;
    frame.blobs.push_back(std::move(is_part ? blobs_[part] : remainder_->blobs[index - part]));
    if (is_part) ++part;
  }
  return frame;
}

}  // namespace gradwire::ucx
