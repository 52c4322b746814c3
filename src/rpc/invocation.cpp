#include "rpc/invocation.h"

#include "base/limits.h"
#include "base/text.h"

namespace gradwire {
namespace {

constexpr size_t kMaxFailureBytes = limits::kHeadBytes / 4;

}  // namespace

Invocation::Invocation(const Environment& env, Peers& peers, const Courier& courier, Outbox& outbox,
                       PeerId caller, uint64_t call, Request request, Parcel parcel,
                       Activity::Token token)
    : env_(env.share(&env)),
      peers_(peers),
      courier_(courier),
      outbox_(outbox),
      caller_(caller),
      call_(call),
      request_(std::move(request)),
      scope_(parcel.scope),
      parcel_(std::move(parcel)),
      token_(std::move(token)) {}

Invocation::~Invocation() {
  if (env_->process.inherited()) {
    [[maybe_unused]] const Activity* parents = token_.release();
    return;
  }
  place.leave();
  if (!ended_) {
    fail_here(Failure{.message = "the function's future was dropped before it had a result"});
  }
}

void Invocation::finish(std::shared_ptr<Object> result) {
  if (ended_) return;
  try {
    if (keeps_result()) {
      result->handover.give();
      slot_->succeed(std::move(result));
      reply({});
    } else {
      reply(request_.is_neutral() ? result->encode_neutral() : result->encode());
    }
  } catch (const std::exception&) {
    fail_here(std::current_exception());
  }
}

void Invocation::reply(const Payload& result) {
  Outgoing outgoing;
  try {
    outgoing = pack(result);
  } catch (const std::exception&) {
    fail_here(std::current_exception());
    return;
  }
  if (ended_.exchange(true)) {
    courier_.withdraw(caller_, outgoing.head, outgoing.payload_offset);
    return;
  }
  const Activity::Token token = std::move(token_);
  if (outgoing.is_on_device()) return send_from_device(std::move(outgoing));
  peers_.send(caller_, outgoing.view());
}

Outgoing Invocation::pack(const Payload& result) const {
  Writer head = message(Kind::kReply);
  head.put(call_);
  DeviceMap devices = request_.devices.inverse();
  if (caller_ == peers_.self().id) devices.keep_others();
  try {
    return courier_.pack(std::move(head), caller_, scope_, result, devices);
  } catch (const DeviceMap::Missing& missing) {
    throw missing.in_reply(peers_.member(caller_).name, peers_.self().name);
  }
}

void Invocation::send_from_device(Outgoing outgoing) const {
  const auto deliver = [&peers = peers_, to = caller_](const Outgoing& ready) {
    peers.send(to, ready.view());
  };
  const auto fail = [&peers = peers_, to = caller_, call = call_,
                     what = request_.describe()](const std::string& reason) {
    const std::string& name = peers.self().name;
    const Failure failure{
        Failure::Kind::kRemote,
        concat("On worker '", name, "', in ", what, ": the result could not be sent: ", reason),
        name};
    Writer head = message(Kind::kFailure);
    failure.write(head.put(call));
    peers.send(to, head);
  };
  outbox_.send(caller_, std::move(outgoing), deliver, fail);
}

void Invocation::fail_here(Failure description) {
  description.kind = Failure::Kind::kRemote;
  description.worker = peers_.self().name;
  description.message =
      concat("On worker '", description.worker, "', in ", request_.describe(), ": ",
             std::string_view(description.message).substr(0, kMaxFailureBytes));
  if (description.exception.size() > kMaxFailureBytes) description.exception.clear();
  fail(description);
}

void Invocation::fail(const Failure& failure) {
  if (ended_.exchange(true)) return;
  const Activity::Token token = std::move(token_);
  if (slot_) slot_->fail(failure);
  Writer head = message(Kind::kFailure);
  failure.write(head.put(call_));
  peers_.send(caller_, head);
}

}  // namespace gradwire
