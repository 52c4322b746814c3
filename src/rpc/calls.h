#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/unobserved_error.h"
#include "rpc/flow_control.h"
#include "rpc/invocation.h"
#include "rpc/thread_reset.h"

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
  /// Whoever raises this call's failure, or passes it on, tells this.
  UnobservedError unobserved;
};

/// Makes requests and serves them. A request is sent at most once. Thread-safe.
class Calls {
 public:
  using Service = std::function<void(const std::shared_ptr<Invocation>&)>;

  Calls(const Environment& env, Peers& peers, const MessageCodec& codec, WorkTracker& work_tracker,
        Duration default_timeout);

  /// These two are for the time before the worker starts. A service runs on a pool thread, under
  /// the contract of Runner::run.
  void serve(Request::Service service, Service routine);
  /// The runner is held only while it runs: its functions may hold references, and so this worker.
  void set_runner(Request::Language language, std::weak_ptr<Runner> runner);

  /// Also for that time.
  void set_device_maps(DeviceMaps maps) { device_maps_ = std::move(maps); }
  const DeviceMaps& device_maps() const { return device_maps_; }

  /// Hands `invocation` to the runner for its language.
  void run_function(const std::shared_ptr<Invocation>& invocation);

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

  /// Runs `job` on a pool thread, in `scope`. A graceful shutdown waits for it.
  void post(CallScope scope, Job job);

  /// For each part of a posted job that runs users' code, if there are several.
  ThreadReset reset_thread_afterwards() const { return {env_, peers_}; }

  Duration default_timeout() const { return default_timeout_; }
  void set_default_timeout(Duration timeout) { default_timeout_ = timeout; }

  /// The failure of something that waited for `worker` for `timeout`.
  Failure timed_out(PeerId worker, Duration timeout, std::string_view activity);

  DeviceSendQueue& send_queue() { return send_queue_; }
  bool has_calls_to(PeerId callee);
  size_t in_flight();
  /// The `most` oldest of the calls that this worker has made, and of those that it serves.
  std::vector<CallState> oldest_made(size_t most);
  std::vector<CallState> oldest_served(size_t most) { return inbound_.oldest(most); }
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
  void let_go_of(const Call& call);
  void arm_timer();
  void expire();
  void on_request(PeerId from, Reader& in, Frame& frame);
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  WorkTracker& work_tracker_;
  FlowControl flow_;
  DeviceSendQueue send_queue_;
  DeviceMaps device_maps_;
  InboundCallTable inbound_;
  std::array<Service, Request::kServices> services_;
  std::array<std::weak_ptr<Runner>, 2> runners_;
  std::atomic<Duration> default_timeout_;
  std::atomic<uint64_t> next_number_ = 1;

  std::mutex mutex_;  // guards everything below
  /// A call stays here past its timeout, until it is settled.
  std::unordered_map<uint64_t, Pending> pending_;
  Deadlines deadlines_;
  TimePoint timer_ = kNever;
};

}  // namespace gradwire
