#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "autograd/contexts.h"
#include "autograd/discovery.h"
#include "autograd/pass.h"
#include "base/mutex.h"
#include "rpc/device_send_queue.h"

namespace gradwire {

/// The table of this worker's running backward passes, with the handlers of their messages.
/// It runs no autograd itself. Thread-safe.
class PassTable {
 public:
  /// Runs this worker's part of a pass that another started, from the Sends `seeds`.
  /// Called under the rules of Network::Listener. `end_as_peer` must follow.
  using Serve = std::function<void(std::shared_ptr<Pass>, Frontier seeds)>;

  PassTable(const Environment& env, Peers& peers, const MessageCodec& codec,
            DeviceSendQueue& send_queue, Contexts& contexts, Serve serve);

  /// Starts every worker that is upstream of `subgraph`, with one message each.
  std::shared_ptr<Pass> start_as_root(PassOptions options, const LocalSubgraph& subgraph);
  /// Waits for the peers, stops them first if the pass has failed, and forgets it.
  void end_as_root(Pass& pass);
  void end_as_peer(Pass& pass);

  /// Fails the pass if a peer or a context that `subgraph` needs is gone, now or later.
  void require(Pass& pass, const LocalSubgraph& subgraph);
  void fail(Pass& pass, Failure failure);

  void post_gradient(Pass& pass, const Recv& recv, const at::Tensor& gradient);
  at::Tensor open_gradient(IncomingMessage incoming) const;

  size_t size();
  std::vector<std::shared_ptr<Pass>> all();

 private:
  std::shared_ptr<Pass> find(GlobalId id);
  void forget(const Pass& pass);
  void report_to_root(GlobalId pass, const std::optional<Failure>& failure);
  void send_from_device(GlobalId pass, PeerId to, OutgoingMessage gradient);
  void abort_peers(Pass& pass);
  void on_start(PeerId root, Reader& in);
  void on_gradient(PeerId from, Reader& in, Frame& frame);
  void on_done(PeerId from, Reader& in);
  void on_lost(PeerId lost);

  const Environment& env_;
  Peers& peers_;
  const MessageCodec& codec_;
  DeviceSendQueue& send_queue_;
  Contexts& contexts_;
  const Serve serve_;

  /// Held while starting and aborting, so that a peer sees passes start in the order of their ids,
  /// and each before its abort.
  Mutex start_mutex_;
  uint64_t next_number_ GUARDED_BY(start_mutex_) = 1;

  Mutex mutex_;
  std::map<GlobalId, std::shared_ptr<Pass>> passes_ GUARDED_BY(mutex_);
  /// By root. A gradient for an unknown pass is early if its id is higher, and late if not.
  std::unordered_map<PeerId, GlobalId> last_started_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
