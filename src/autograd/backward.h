#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "autograd/capture.h"
#include "autograd/pass_table.h"
#include "autograd/recorder.h"
#include "base/mutex.h"
#include "rpc/client.h"
#include "rpc/server.h"

namespace gradwire {

/// The executor of backward passes across workers: those that `run` starts, those that torch's
/// engine starts by reaching a Recv, and this worker's part of other workers' passes. Thread-safe.
class Backward final : private NodeActions {
 public:
  Backward(const Environment& env, Peers& peers, MessageCodec& codec, RpcClient& client,
           RpcServer& server, DeviceSendQueue& send_queue, Contexts& contexts,
           WorkTracker& work_tracker);

  /// For the time before the worker starts.
  void set_find_replicated(FindReplicated find) { find_replicated_ = std::move(find); }

  /// Adds the gradients of `roots` to `context` on every worker, and returns when all are done.
  /// `gradients` is empty, or has one entry per root, which may be undefined for a scalar.
  /// A failed pass is raised through the Embedder. The GIL must not be held.
  void run(GlobalId context, const std::vector<at::Tensor>& roots,
           std::vector<at::Tensor> gradients, bool retain_graph, bool create_graph);

  size_t passes() { return table_.size(); }
  std::vector<std::shared_ptr<Pass>> all_passes() { return table_.all(); }

 private:
  class EngineDrivenPass;

  at::Tensor run(const Send& send) override;
  void run(Recv& recv, const at::Tensor& gradient) override;

  std::shared_ptr<Pass> start(PassOptions options, const LocalSubgraph& subgraph);
  std::shared_ptr<Pass> start_engine_driven(Recv& first);
  void serve(const std::shared_ptr<Pass>& pass, const Frontier& seeds);
  void run_subgraph(const std::shared_ptr<Pass>& pass, const LocalSubgraph& subgraph,
                    const edge_list& roots, variable_list gradients);
  void note_plain_pass(const PassOptions& options);
  void note_context_pass(GlobalId context, ContextState& state, const Capture& capture);
  void fail_locally(Pass& pass, const std::exception_ptr& error);

  std::shared_ptr<Pass> pass_of_current_task();
  void set_pass_of_task(int task, std::shared_ptr<Pass> pass);

  const Environment& env_;
  Peers& peers_;
  RpcClient& client_;
  RpcServer& server_;
  Contexts& contexts_;
  WorkTracker& work_tracker_;
  PassTable table_;
  Recorder recorder_;
  FindReplicated find_replicated_;

  Mutex start_mutex_;  // lets one of the engine's threads start a task's pass
  Mutex mutex_;
  std::unordered_map<int, std::shared_ptr<Pass>> tasks_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
