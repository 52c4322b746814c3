#include "transport/ucx/outgoing_transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gradwire::ucx {

void OutgoingTransfer::copy(std::string_view blob, BlobSource* source) {
  size_t unposted = blob.size();
  std::shared_ptr<Blob> piece;
  size_t filled = 0;
  const auto take = [&](std::string_view bytes) {
    while (!bytes.empty()) {
      if (!piece) piece = std::make_shared<Blob>(memory_.allocate(std::min(kPieceBytes, unposted)));
      const size_t size = std::min(bytes.size(), piece->size() - filled);
      std::memcpy(piece->data() + filled, bytes.data(), size);
      bytes.remove_prefix(size);
      filled += size;
      if (filled < piece->size()) continue;
      const Fabric::Piece full{number_++, {piece->data(), std::exchange(filled, 0)}};
      unposted -= full.bytes.size();
      post_(full, std::exchange(piece, nullptr));
    }
  };
  if (source != nullptr) {
    source->read(take);
  } else {
    take(blob);
  }
}

bool OutgoingTransfer::snapshot(BlobSource& source) {
  std::shared_ptr<Blob> copy;
  try {
    copy = std::make_shared<Blob>(source.snapshot());
  } catch (const std::exception&) {
    return false;
  }
  for (size_t start = 0; start < copy->size(); start += kPieceBytes) {
    const size_t size = std::min(kPieceBytes, copy->size() - start);
    post_({number_++, {copy->data() + start, size}, source.device()}, copy);
  }
  return true;
}

}  // namespace gradwire::ucx
