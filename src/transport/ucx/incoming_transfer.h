#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "transport/link.h"
#include "transport/ucx/messages.h"

namespace gradwire::ucx {

/// The reassembly of one incoming frame, whose parts come by UCX and whose remainder comes by the
/// link. Not thread-safe.
class IncomingTransfer {
 public:
  explicit IncomingTransfer(Announce announce);
  IncomingTransfer(const IncomingTransfer&) = delete;
  IncomingTransfer& operator=(const IncomingTransfer&) = delete;
  /// Memory that the sender may still write to is never used again.
  ~IncomingTransfer();

  uint64_t transfer() const { return announce_.transfer; }

  /// Gets memory for each part, and returns what is to be received there. Another thread may call
  /// `note_remainder`, `note_sent` and `is_complete` meanwhile.
  std::vector<Fabric::Piece> prepare(const std::function<Blob(const Part&)>& allocate);

  void note_piece() { --missing_pieces_; }
  /// Throws ProtocolError.
  void note_remainder(Frame remainder);
  void note_sent() { sent_ = true; }

  /// Pieces alone are not enough: a sender that has given up reuses its memory, which UCX may
  /// read all the same.
  bool is_complete() const { return missing_pieces_ == 0 && remainder_ && sent_; }
  Frame take_frame();

 private:
  const Announce announce_;
  std::vector<Blob> blobs_;
  uint64_t missing_pieces_;
  std::optional<Frame> remainder_;
  bool sent_ = false;
};

}  // namespace gradwire::ucx
