#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "base/unobserved_error.h"
#include "rpc/flow_control.h"
#include "rpc/invocation.h"

namespace gradwire {

/// A request on the worker that made it. Its value is the reply, for MessageCodec::open.
class Call : public Promise<IncomingMessage> {
 public:
  Call(uint64_t number, PeerId callee, Request request, CallScope scope, Duration timeout)
      : number(number),
        callee(callee),
        request(std::move(request)),
        scope(scope),
        timeout(timeout) {}

  const uint64_t number;
  const PeerId callee;
  const Request request;
  const CallScope scope;
  const Duration timeout;
  /// Marked by whoever raises this call's failure or passes it on.
  UnobservedError unobserved;
};

/// The caller's side of calls: it sends each request at most once, and tracks it until its reply,
/// its timeout or the loss of its callee. Thread-safe.
class RpcClient {
 public:
  RpcClient(const Environment& env, Peers& peers, const MessageCodec& codec, FlowControl& flow,
            DeviceSendQueue& send_queue, WorkTracker& work_tracker, Duration default_timeout);

  /// For the time before the worker starts.
  void set_device_maps(DeviceMaps maps) { device_maps_ = std::move(maps); }
  const DeviceMaps& device_maps() const { return device_maps_; }

  /// Sends a request in this thread's CallScope; `arguments` may change as soon as this returns.
  /// No `timeout` means the default, and zero means none. `settled` runs when the callee has
  /// answered or is lost, which may be long after a timeout, under the rules of Network::Listener.
  /// Throws Error, with nothing sent, for what cannot be sent and beyond the limits.
  std::shared_ptr<Call> start(PeerId to, Request request, const Payload& arguments,
                              std::optional<Duration> timeout, Job settled = nullptr);

  /// Ends `call` with `failure`, and drops its request if that has not left yet.
  void abandon(const std::shared_ptr<Call>& call, Failure failure);

  /// Fails `call` and drops its request, but only if that has not left yet. Tells whether it did.
  bool cancel_if_unsent(const Call& call);

  Duration default_timeout() const { return default_timeout_; }
  void set_default_timeout(Duration timeout) { default_timeout_ = timeout; }

  /// The failure of something that waited for `worker` for `timeout`.
  Failure timed_out(PeerId worker, Duration timeout, std::string_view activity);

  bool has_calls_to(PeerId callee);
  size_t in_flight();
  /// The `most` oldest of the calls that this worker has made.
  std::vector<CallState> oldest(size_t most);
  size_t held_back() { return flow_.held_back(); }

 private:
  using Deadlines = std::multimap<TimePoint, uint64_t>;
  struct Pending {
    std::shared_ptr<Call> call;
    Deadlines::iterator deadline;
    Job settled;
    WorkTracker::Token token;
    TimePoint since;
  };

  DeviceMap devices_for(PeerId callee);
  OutgoingMessage pack(const Call& call, const Payload& arguments);
  void send_from_device(const Call& call, OutgoingMessage outgoing);
  bool register_call(const std::shared_ptr<Call>& call, Job& settled);
  std::optional<Pending> take(PeerId callee, uint64_t number);
  template <class End>
  void settle(PeerId callee, uint64_t number, const End& end);
  bool fail(Call& call, Failure failure);
  void replace_with_placeholder(const Call& call);
  void arm_timer() REQUIRES(mutex_);
  void expire();
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  FlowControl& flow_;
  DeviceSendQueue& send_queue_;
  WorkTracker& work_tracker_;
  DeviceMaps device_maps_;
  std::atomic<Duration> default_timeout_;
  std::atomic<uint64_t> next_number_ = 1;

  Mutex mutex_;
  /// A call stays here past its timeout, until it is settled.
  std::unordered_map<uint64_t, Pending> pending_ GUARDED_BY(mutex_);
  Deadlines deadlines_ GUARDED_BY(mutex_);
  TimePoint timer_ GUARDED_BY(mutex_) = kNever;
};

}  // namespace gradwire
