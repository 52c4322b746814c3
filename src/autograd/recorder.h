#pragma once

#include <atomic>
#include <memory>

#include "autograd/contexts.h"
#include "rpc/message_codec.h"

namespace gradwire {

class NodeActions;
class UpstreamCache;

/// The message extension that records the tensors sent inside a context: a Send where one leaves, a
/// Recv where it arrives. Outside a context, a tensor that requires a gradient arrives as a fresh
/// leaf. A section that is not empty begins with the id of its lease, which is 0 except in an
/// implicit context.
class Recorder final : private MessageExtension {
 public:
  Recorder(const Environment& env, Peers& peers, MessageCodec& codec, Contexts& contexts,
           NodeActions& actions);

 private:
  void attach(PeerId to, CallScope scope, const Payload& payload, Writer& section) override;
  void withdraw(PeerId to, Reader section) override;
  void arrive(PeerId from, CallScope scope, Reader section, Payload& payload) override;
  void open(CallScope scope, Reader section, Payload& payload) override;

  const Environment& env_;
  const PeerId self_;
  Contexts& contexts_;
  NodeActions& actions_;
  const std::shared_ptr<UpstreamCache> upstream_cache_;
  std::atomic<uint64_t> next_number_ = 1;
  const std::shared_ptr<std::atomic<bool>> warned_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace gradwire
