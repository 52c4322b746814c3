#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "optim/shard_service.h"

namespace gradwire {

/// The layers of one worker through which a coordinator reaches shards.
struct ShardClient {
  const MessageCodec& codec;
  /// This worker's own.
  ShardService service;
};

/// One owner's arguments for an operation of ShardService.
struct ShardRequest {
  Value::List arguments;
  /// Whether to run it on the calling thread if this worker is the owner. Embedder objects and
  /// exceptions then stay what they are.
  bool prefers_direct_call = false;
};

/// One operation that runs on several owners at once. For one thread at a time.
class ShardCalls {
 public:
  /// Sends the requests in this thread's CallScope, and then runs the direct one. Throws, with
  /// nothing sent, if one of them cannot be encoded.
  ShardCalls(const ShardClient& client, std::string_view operation,
             std::vector<ShardRequest> requests);

  size_t size() const { return entries_.size(); }
  const std::string& owner_name(size_t request) const;

  /// Until every owner has answered or failed. Throws only if the Embedder interrupts the wait.
  void wait();

  /// These two are for after `wait`, and go by the order of the requests.
  std::optional<Failure::Kind> failure(size_t request) const;
  /// Raises the direct call's error, or else the first one. Call it at most once.
  std::vector<Value> take_results();

 private:
  /// Has a call, or else the direct call's result, or an error from this thread.
  struct Entry {
    std::shared_ptr<Reference> subject = nullptr;
    std::shared_ptr<Call> call = nullptr;
    Value result = {};
    std::exception_ptr error = nullptr;
  };

  const ShardClient client_;
  std::vector<Entry> entries_;
};

/// Waits for all owners before it raises, so that none is still at work when the caller goes on.
std::vector<Value> call_all(const ShardClient& client, std::string_view operation,
                            std::vector<ShardRequest> requests);

}  // namespace gradwire
