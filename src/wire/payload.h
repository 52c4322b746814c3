#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gradwire {

class Reference;

/// Arguments or a result: opaque bytes, which name the tensors and references by their index.
struct Payload {
  enum class Format : uint8_t { kMessagePack, kPickle };

  Format format = Format::kMessagePack;
  std::string bytes = {};
  std::vector<at::Tensor> tensors = {};
  std::vector<std::shared_ptr<Reference>> references = {};
  /// Between a message's arrival and its opening: what keeps its tensors' histories on the sender.
  std::shared_ptr<void> lease = nullptr;
};

}  // namespace gradwire
