#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "transport/blob.h"

/// Tensors to and from bytes: a description in a frame's head, and the elements in its blobs.
/// Autograd state is not part of it.
namespace gradwire {

/// The blobs of an outgoing frame, with the tensors that they point into.
struct OutgoingBlobs {
  std::vector<std::string_view> views;
  std::vector<at::Tensor> temporaries;
};

/// Adds views of `tensor`'s own memory where its elements lie densely, else of a copy.
/// Throws Error for what cannot be sent.
void write_tensor(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs);

/// Hands out the blobs of a received frame in order.
class IncomingBlobs {
 public:
  explicit IncomingBlobs(std::vector<Blob> blobs) : blobs_(std::move(blobs)) {}

  Blob take() {
    if (next_ == blobs_.size()) throw ProtocolError("a part is missing");
    return std::move(blobs_[next_++]);
  }

 private:
  std::vector<Blob> blobs_;
  size_t next_ = 0;
};

/// An ordinary, resizable tensor that uses its blobs in place. Throws at a bad description.
at::Tensor read_tensor(Reader& in, IncomingBlobs& blobs);

}  // namespace gradwire
