#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "transport/link.h"
#include "transport/ucx/messages.h"

namespace gradwire::ucx {

/// The splitter of one outgoing frame's parts into pieces. UCX reads them when the peer asks, long
/// after Link::send has returned, so each is a copy.
class OutgoingTransfer {
 public:
  /// `owner` keeps the piece's bytes.
  using Post = std::function<void(Fabric::Piece piece, std::shared_ptr<Blob> owner)>;

  OutgoingTransfer(Network& memory, uint64_t first_number, Post post)
      : memory_(memory), number_(first_number), post_(std::move(post)) {}

  /// Through host memory. These throw what the source and the allocator throw.
  void copy(std::string_view blob, BlobSource* source);
  /// From device memory. False, with nothing sent, if the device has no room for a copy.
  bool snapshot(BlobSource& source);

 private:
  Network& memory_;
  uint64_t number_;
  const Post post_;
};

}  // namespace gradwire::ucx
