#include "rpc/invocation.h"

#include "base/text.h"
#include "device/last_write.h"
#include "rpc/draw_log.h"

namespace gradwire {
namespace {

/// `what` is from Request::describe.
Failure failure_in(const Peers& peers, std::string_view what, Failure description) {
  description.kind = Failure::Kind::kRemote;
  description.worker = peers.self().name;
  description.message =
      concat("On worker '", description.worker, "', in ", what, ": ", description.message);
  return description;
}

Failure unsent_result(const Peers& peers, std::string_view what, const std::string& reason) {
  return failure_in(peers, what, {.message = "the result could not be sent: " + reason});
}

void send_failure(Peers& peers, PeerId caller, uint64_t call, const Failure& failure) {
  Writer head = message(MessageType::kFailure);
  failure.write(head.put(call));
  peers.send(caller, head);
}

/// A reply to this worker itself is copied, and so may find no memory.
void send_or_withdraw(Peers& peers, const MessageCodec& codec, PeerId caller,
                      const OutgoingMessage& reply) {
  try {
    peers.send(caller, reply.view());
  } catch (...) {
    codec.withdraw(caller, reply.head, reply.payload_offset);
    throw;
  }
}

CallScope scope_of_request(CallScope scope, const Request& request, const DrawLog* draws) {
  const CheckpointTag& tag = request.checkpoint;
  scope.modes = {request.autocast, {tag.phase, tag.retained, 0, draws ? draws->id() : 0}};
  return scope;
}

}  // namespace

void OwnedObject::record_streams() {
  if (!accelerator_in_use()) return;
  stream_sync_.record();
  for (const at::Tensor& tensor : plain_tensors()) {
    if (auto mark = LastWrite::mark(tensor)) last_writes_.push_back(std::move(mark));
  }
}

Invocation::Invocation(const Environment& env, Peers& peers, const MessageCodec& codec,
                       DeviceSendQueue& send_queue, PeerId caller, uint64_t call, Request request,
                       IncomingMessage incoming, WorkTracker::Token token)
    : env_(env.share(&env)),
      peers_(peers),
      codec_(codec),
      send_queue_(send_queue),
      caller_(caller),
      call_(call),
      request_(std::move(request)),
      draws_(request_.checkpoint.phase == CheckpointPhase::kNone
                 ? nullptr
                 : DrawLog::open(caller, peers.self().id, incoming.scope.context,
                                 request_.checkpoint)),
      scope_(scope_of_request(incoming.scope, request_, draws_.get())),
      incoming_(std::move(incoming)),
      token_(std::move(token)) {}

Invocation::~Invocation() {
  if (env_->process.inherited()) {
    [[maybe_unused]] const WorkTracker* parents = token_.release();
    return;
  }
  list_node.leave();
  if (!ended_) {
    fail_here(Failure{.message = "the function's future was dropped before it had a result"});
  }
}

void Invocation::finish(std::shared_ptr<OwnedObject> result) {
  if (ended_) return;
  try {
    if (keeps_result()) {
      close_draw_log();
      result->record_streams();
      slot_->succeed(std::move(result));
      reply({});
    } else {
      reply(request_.is_cross_language() ? result->encode_cross_language() : result->encode());
    }
  } catch (const std::exception&) {
    fail_here(std::current_exception());
  }
}

void Invocation::reply(const Payload& result) {
  OutgoingMessage outgoing;
  try {
    close_draw_log();
    outgoing = pack(result);
  } catch (const std::exception&) {
    fail_here(std::current_exception());
    return;
  }
  if (ended_.exchange(true)) {
    codec_.withdraw(caller_, outgoing.head, outgoing.payload_offset);
    return;
  }
  const WorkTracker::Token token = std::move(token_);
  if (outgoing.is_on_device()) return send_from_device(std::move(outgoing));
  try {
    send_or_withdraw(peers_, codec_, caller_, outgoing);
  } catch (const std::exception& error) {
    send_failure(peers_, caller_, call_, unsent_result(peers_, request_.describe(), error.what()));
  }
}

void Invocation::close_draw_log() const {
  if (!draws_) return;
  if (const std::optional<std::string> error = draws_->close()) throw Error(*error);
}

OutgoingMessage Invocation::pack(const Payload& result) const {
  Writer head = message(MessageType::kReply);
  head.put(call_);
  DeviceMap devices = request_.devices.inverse();
  if (caller_ == peers_.self().id) devices.keep_others();
  try {
    return codec_.pack(std::move(head), caller_, scope_, result, devices);
  } catch (const DeviceMap::Missing& missing) {
    throw missing.in_reply(peers_.member(caller_).name, peers_.self().name);
  }
}

void Invocation::send_from_device(OutgoingMessage outgoing) const {
  const auto deliver = [&peers = peers_, &codec = codec_,
                        to = caller_](const OutgoingMessage& ready) {
    send_or_withdraw(peers, codec, to, ready);
  };
  const auto fail = [&peers = peers_, to = caller_, call = call_,
                     what = request_.describe()](const std::string& reason) {
    send_failure(peers, to, call, unsent_result(peers, what, reason));
  };
  send_queue_.send(caller_, std::move(outgoing), deliver, fail,
                   /*is_fetch=*/request_.service == Request::Service::kFetch);
}

void Invocation::fail_here(Failure description) {
  fail(failure_in(peers_, request_.describe(), std::move(description)));
}

void Invocation::fail(const Failure& failure) {
  if (ended_.exchange(true)) return;
  const WorkTracker::Token token = std::move(token_);
  if (draws_) draws_->close();  // the region may catch the failure and go on
  if (slot_) slot_->fail(failure);
  send_failure(peers_, caller_, call_, failure);
}

}  // namespace gradwire
