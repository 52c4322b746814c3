#include "rpc/client.h"

#include <algorithm>

#include "base/limits.h"
#include "base/printable.h"
#include "base/text.h"

namespace gradwire {

RpcClient::RpcClient(const Environment& env, Peers& peers, const MessageCodec& codec,
                     FlowControl& flow, DeviceSendQueue& send_queue, WorkTracker& work_tracker,
                     Duration default_timeout)
    : env_(env),
      peers_(peers),
      codec_(codec),
      flow_(flow),
      send_queue_(send_queue),
      work_tracker_(work_tracker),
      default_timeout_(default_timeout) {
  peers.handle(MessageType::kReply, [this](PeerId from, Reader& in, Frame& frame) {
    const auto number = in.get<uint64_t>();
    IncomingMessage reply = codec_.receive(from, in, frame);
    settle(from, number, [&](Call& call) {
      env_.timeline.end({TracePoint::Kind::kCall, from, number});
      call.succeed(std::move(reply));
    });
  });
  peers.handle(MessageType::kFailure, [this](PeerId from, Reader& in, Frame&) {
    const auto number = in.get<uint64_t>();
    Failure failure = Failure::read(in);
    settle(from, number, [&](Call& call) { fail(call, std::move(failure)); });
  });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

std::shared_ptr<Call> RpcClient::start(PeerId to, Request request, const Payload& arguments,
                                       std::optional<Duration> timeout, Job settled) {
  env_.refuse_if_inherited();
  request.devices = devices_for(to);
  const CallScope scope = CallScope::current();
  if (scope.modes && request.service != Request::Service::kFetch) {
    request.autocast = scope.modes->autocast;
    request.checkpoint = scope.modes->checkpoint.tag_call(to, request.function);
  }
  auto call = std::make_shared<Call>(next_number_++, to, std::move(request), scope,
                                     timeout.value_or(default_timeout_));
  OutgoingMessage outgoing = pack(*call, arguments);
  env_.timeline.begin({TracePoint::Kind::kCall, to, call->number, call->request.name()});
  bool registered = false;
  try {
    registered = register_call(call, settled);
    if (registered && outgoing.is_on_device()) {
      send_from_device(*call, std::exchange(outgoing, {}));
    } else if (registered) {
      flow_.send(to, call->number, outgoing);
    }
  } catch (...) {
    env_.timeline.end({TracePoint::Kind::kCall, to, call->number, "it could not be sent"});
    if (registered) {
      take(to, call->number);
    } else {
      codec_.withdraw(to, outgoing.head, outgoing.payload_offset);
    }
    throw;
  }
  if (!registered) {
    codec_.withdraw(to, outgoing.head, outgoing.payload_offset);
    Failure loss = peers_.loss(to, call->request.describe());
    if (peers_.is_lost(peers_.self().id)) {  // then how the callee ended is beside the point
      loss.message = concat("Lost worker '", loss.worker, "' before ", call->request.describe(),
                            ": this worker has shut down");
    }
    fail(*call, std::move(loss));
    if (settled) settled();
  }
  return call;
}

DeviceMap RpcClient::devices_for(PeerId callee) {
  DeviceMap devices;
  if (!device_maps_.empty()) {
    const auto found = device_maps_.find(peers_.member(callee).name);
    if (found != device_maps_.end()) devices = found->second;
  }
  if (callee == peers_.self().id) devices.keep_others();
  return devices;
}

OutgoingMessage RpcClient::pack(const Call& call, const Payload& arguments) {
  Writer head = message(MessageType::kRequest);
  call.request.write(head.put(call.number));
  try {
    return codec_.pack(std::move(head), call.callee, call.scope, arguments, call.request.devices);
  } catch (const DeviceMap::Missing& missing) {
    throw missing.in_request(peers_.self().name, peers_.member(call.callee).name);
  }
}

void RpcClient::send_from_device(const Call& call, OutgoingMessage outgoing) {
  const PeerId to = call.callee;
  const uint64_t number = call.number;
  const auto fail_unsent = [=, this](const std::string& reason) {
    settle(to, number, [&](Call& unsent) {
      if (unsent.done().is_set()) return;
      fail(unsent, {.message = concat(unsent.request.describe(), " could not be sent: ", reason)});
    });
  };
  const auto is_abandoned = [=, this] {
    const MutexLock lock(mutex_);
    const auto found = pending_.find(number);
    return found != pending_.end() && found->second.call->done().is_set() &&
           found->second.call->request.service != Request::Service::kCreate;
  };
  const auto deliver = [=, this](const OutgoingMessage& ready) {
    if (!is_abandoned()) return flow_.send(to, number, ready);
    codec_.withdraw(to, ready.head, ready.payload_offset);
    settle(to, number, [](Call&) {});
  };
  send_queue_.send(to, std::move(outgoing), deliver, fail_unsent);
}

/// False if the callee is gone.
bool RpcClient::register_call(const std::shared_ptr<Call>& call, Job& settled) {
  const TimePoint now = env_.scheduler.now();
  const TimePoint deadline = deadline_after(now, call->timeout);
  const MutexLock lock(mutex_);
  // A worker that is leaving still serves itself, since its functions may need that to finish.
  const bool to_self = call->callee == peers_.self().id;
  if (to_self ? peers_.is_lost(call->callee) : !peers_.takes_calls(call->callee)) return false;
  if (pending_.size() >= limits::kCallsInFlight) {
    throw Error(concat("this worker has ", pending_.size(),
                       " calls in flight, which is the limit. Wait for some of them first"));
  }
  const auto entry = deadlines_.emplace_hint(deadlines_.end(), deadline, call->number);
  pending_.emplace(call->number,
                   Pending{call, entry, std::move(settled), work_tracker_.begin(), now});
  arm_timer();
  return true;
}

std::optional<RpcClient::Pending> RpcClient::take(PeerId callee, uint64_t number) {
  const MutexLock lock(mutex_);
  const auto found = pending_.find(number);
  if (found == pending_.end() || found->second.call->callee != callee) return std::nullopt;
  Pending taken = std::move(found->second);
  pending_.erase(found);
  if (taken.deadline != deadlines_.end()) deadlines_.erase(taken.deadline);
  return taken;
}

/// The only way out of `pending_` for a call that was sent.
template <class End>
void RpcClient::settle(PeerId callee, uint64_t number, const End& end) {
  const std::optional<Pending> pending = take(callee, number);
  if (!pending) return;
  end(*pending->call);
  if (pending->settled) pending->settled();
}

/// False if the call had ended before.
bool RpcClient::fail(Call& call, Failure failure) {
  env_.timeline.end({TracePoint::Kind::kCall, call.callee, call.number, failure.message});
  if (!call.fail(std::move(failure))) return false;
  if (peers_.is_stopping()) return true;  // whoever leaves at once gives up its calls
  call.unobserved.hold(env_,
                       concat(printable(call.request.describe()), " on worker '",
                              peers_.member(call.callee).name, "'"),
                       call.failure()->message);
  return true;
}

void RpcClient::abandon(const std::shared_ptr<Call>& call, Failure failure) {
  if (fail(*call, std::move(failure)) && !cancel_if_unsent(*call)) replace_with_placeholder(*call);
}

/// Leaves a placeholder to wait for the callee's answer, which may never come, so that the failure
/// of `call` is logged as soon as its users have dropped it unread.
void RpcClient::replace_with_placeholder(const Call& call) {
  auto placeholder =
      std::make_shared<Call>(call.number, call.callee, call.request, call.scope, call.timeout);
  placeholder->fail({});
  const MutexLock lock(mutex_);
  if (const auto found = pending_.find(call.number); found != pending_.end()) {
    found->second.call.swap(placeholder);
  }
}

bool RpcClient::cancel_if_unsent(const Call& call) {
  // Others may hold the reference already, so its creation must go ahead.
  if (call.request.service == Request::Service::kCreate) return false;
  if (!flow_.drop(call.callee, call.number)) return false;
  settle(call.callee, call.number, [this](Call& dropped) {
    if (dropped.done().is_set()) return;
    dropped.unobserved.mark_observed();  // its user asked for this
    fail(dropped, {.message = dropped.request.describe() + " was cancelled before it was sent"});
  });
  return true;
}

/// One timer serves all calls, so most calls never touch it.
void RpcClient::arm_timer() {
  if (deadlines_.empty() || deadlines_.begin()->first >= timer_) return;
  timer_ = deadlines_.begin()->first;
  env_.scheduler.at(timer_, [this] { expire(); });
}

void RpcClient::expire() {
  const TimePoint now = env_.scheduler.now();
  std::vector<std::shared_ptr<Call>> late;
  {
    const MutexLock lock(mutex_);
    while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
      Pending& pending = pending_.at(deadlines_.begin()->second);
      deadlines_.erase(std::exchange(pending.deadline, deadlines_.end()));
      late.push_back(pending.call);
    }
    if (timer_ <= now) timer_ = kNever;
    arm_timer();
  }
  for (const auto& call : late) {
    abandon(call, timed_out(call->callee, call->timeout, call->request.describe()));
  }
}

Failure RpcClient::timed_out(PeerId worker, Duration timeout, std::string_view activity) {
  const std::string& name = peers_.member(worker).name;
  return {Failure::Kind::kTimeout,
          concat("RPC ran for more than set timeout (", to_milliseconds(timeout), " ms): worker '",
                 name, "' has not finished ", activity),
          name};
}

void RpcClient::on_lost(PeerId lost) {
  std::vector<uint64_t> numbers;
  {
    const MutexLock lock(mutex_);
    for (const auto& [number, pending] : pending_) {
      if (pending.call->callee == lost) numbers.push_back(number);
    }
  }
  std::ranges::sort(numbers);
  for (const uint64_t number : numbers) {
    settle(lost, number,
           [&](Call& call) { fail(call, peers_.loss(lost, call.request.describe())); });
  }
}

bool RpcClient::has_calls_to(PeerId callee) {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(
      pending_, [&](const auto& entry) { return entry.second.call->callee == callee; });
}

std::vector<CallState> RpcClient::oldest(size_t most) {
  std::vector<CallState> calls;
  {
    const MutexLock lock(mutex_);
    std::vector<uint64_t> numbers;
    numbers.reserve(pending_.size());
    for (const auto& entry : pending_) numbers.push_back(entry.first);
    const auto last = numbers.begin() + static_cast<ptrdiff_t>(std::min(most, numbers.size()));
    std::partial_sort(numbers.begin(), last, numbers.end());
    numbers.erase(last, numbers.end());
    for (const uint64_t number : numbers) {
      const Pending& pending = pending_.at(number);
      Call& call = *pending.call;
      calls.push_back({call.callee, number, std::string(call.request.name()), pending.since,
                       CallState::Stage::kSent, call.done().is_set()});
    }
  }
  for (CallState& call : calls) {
    if (flow_.is_held_back(call.peer, call.number)) call.stage = CallState::Stage::kHeldBack;
  }
  return calls;
}

size_t RpcClient::in_flight() {
  const MutexLock lock(mutex_);
  return pending_.size();
}

}  // namespace gradwire
