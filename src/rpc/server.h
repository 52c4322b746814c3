#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "base/promise.h"
#include "rpc/flow_control.h"
#include "rpc/invocation.h"
#include "rpc/thread_reset.h"

namespace gradwire {

/// The callee's side of calls: it runs incoming requests, and other users' code, on the thread
/// pool. Thread-safe.
class RpcServer {
 public:
  using Service = std::function<void(const std::shared_ptr<Invocation>&)>;

  RpcServer(const Environment& env, Peers& peers, const MessageCodec& codec, FlowControl& flow,
            DeviceSendQueue& send_queue, WorkTracker& work_tracker);

  /// These three are for the time before the worker starts. A service runs on a pool thread, under
  /// the contract of Runner::run.
  void serve(Request::Service service, Service routine);
  /// The runner is held only while it runs: its functions may hold references, and so this worker.
  void set_runner(Request::Language language, std::weak_ptr<Runner> runner);
  /// Requests wait until `joined` has ended, and are refused if it has failed.
  void serve_after(Promise<bool>& joined) { joined_ = &joined; }

  /// Hands `invocation` to the runner for its language.
  void run_function(const std::shared_ptr<Invocation>& invocation);

  /// Runs `job` on a pool thread, in `scope`. A graceful shutdown waits for it.
  void post(CallScope scope, Job job);

  /// For each part of a posted job that runs users' code, if there are several.
  ThreadReset reset_thread_afterwards() const { return {env_, peers_}; }

  /// The `most` oldest requests that have no answer yet.
  std::vector<CallState> oldest(size_t most) { return inbound_.oldest(most); }

 private:
  void on_request(PeerId from, Reader& in, Frame& frame);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  FlowControl& flow_;
  DeviceSendQueue& send_queue_;
  WorkTracker& work_tracker_;
  InboundCallTable inbound_;
  std::array<Service, Request::kServices> services_;
  std::array<std::weak_ptr<Runner>, 2> runners_;
  Promise<bool>* joined_ = nullptr;
};

}  // namespace gradwire
