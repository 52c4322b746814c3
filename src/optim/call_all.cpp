#include "optim/call_all.h"

#include <string>

#include "optim/embedder_objects.h"
#include "rpc/call_wait.h"
#include "wire/values.h"

namespace gradwire {

ShardCalls::ShardCalls(const ShardClient& client, std::string_view operation,
                       std::vector<ShardRequest> requests)
    : client_(client), entries_(requests.size()) {
  References& references = client.service.references;
  references.env().refuse_if_inherited();
  std::vector<std::optional<Payload>> payloads(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    entries_[i].subject = requests[i].arguments.at(0).as<std::shared_ptr<Reference>>();
    if (requests[i].prefers_direct_call && entries_[i].subject->is_owner()) continue;
    payloads[i] = to_payload(serialize_embedder_objects({std::move(requests[i].arguments)}));
  }
  const auto attempt = [](Entry& entry, const auto& action) {
    try {
      action();
    } catch (const std::exception&) {
      entry.error = std::current_exception();
    }
  };
  const Request request{.function = std::string(kShardFunctionPrefix).append(operation)};
  for (size_t i = 0; i < requests.size(); ++i) {
    const std::optional<Payload>& payload = payloads[i];
    if (!payload) continue;
    const ProfilerRange range(ProfilerRange::Verb::kAsync, request, references.peers(),
                              entries_[i].subject->owner());
    attempt(entries_[i], [&] {
      entries_[i].call = references.use(entries_[i].subject, request, *payload, std::nullopt);
    });
  }
  for (size_t i = 0; i < requests.size(); ++i) {
    if (payloads[i]) continue;
    attempt(entries_[i],
            [&] { entries_[i].result = client.service.run(operation, requests[i].arguments); });
  }
}

const std::string& ShardCalls::owner_name(size_t request) const {
  return client_.service.references.peers().member(entries_.at(request).subject->owner()).name;
}

void ShardCalls::wait() {
  const References& references = client_.service.references;
  for (const Entry& entry : entries_) {
    if (!entry.call) continue;
    const CallWait shown(references.env(), references.peers(), *entry.call);
    Event& done = entry.call->done();
    if (!done.is_set()) references.env().scheduler.wait(done, kNever);
  }
  for (const Entry& entry : entries_) {
    if (entry.call) entry.call->unobserved.mark_observed();  // one error is raised, and none logged
  }
}

std::optional<Failure::Kind> ShardCalls::failure(size_t request) const {
  const Entry& entry = entries_.at(request);
  if (entry.error) return Failure::Kind::kLocal;
  if (!entry.call) return std::nullopt;
  const std::optional<Failure>& failure = entry.call->failure();
  return failure ? std::optional(failure->kind) : std::nullopt;
}

std::vector<Value> ShardCalls::take_results() {
  for (const Entry& entry : entries_) {
    if (entry.error) std::rethrow_exception(entry.error);
  }
  std::vector<Value> results;
  results.reserve(entries_.size());
  for (Entry& entry : entries_) {
    if (!entry.call) {
      results.push_back(std::move(entry.result));
    } else if (const std::optional<Failure>& failure = entry.call->failure()) {
      client_.service.references.env().embedder.raise(*failure);
    } else {
      results.push_back(from_payload(client_.codec.open(std::move(entry.call->value()))));
    }
  }
  return results;
}

std::vector<Value> call_all(const ShardClient& client, std::string_view operation,
                            std::vector<ShardRequest> requests) {
  ShardCalls calls(client, operation, std::move(requests));
  calls.wait();
  return calls.take_results();
}

}  // namespace gradwire
