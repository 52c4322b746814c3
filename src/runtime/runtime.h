#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "autograd/contexts.h"
#include "base/mutex.h"
#include "cluster/barriers.h"
#include "cluster/dynamic_join.h"
#include "cluster/dynamic_leave.h"
#include "cluster/shutdown.h"
#include "gradwire/options.h"
#include "optim/step_executor.h"
#include "remote_tensor/tensor_client.h"
#include "remote_tensor/tensor_server.h"
#include "rref/references.h"
#include "runtime/platform.h"

namespace gradwire {

class Backward;
class Observer;

/// All the layers of one worker, under the C++ API and the Python one alike.
///
/// Handles and pool threads own it too, so it may stay in memory long after `stop`.
/// Whoever made it must call `stop` before letting go.
class Runtime : public std::enable_shared_from_this<Runtime> {
  // Declared first, since the layers are built on them.
  const std::shared_ptr<Embedder> embedder_;
  const std::unique_ptr<Platform> platform_;
  Environment env_;

 public:
  /// Finds the other workers. Nothing is served until `start`. See Member for `program`.
  /// A `secret` takes the place of the user's key.
  static std::shared_ptr<Runtime> join(const std::string& name, const Options& options,
                                       std::shared_ptr<Embedder> embedder, std::string program = {},
                                       const std::optional<std::string>& secret = std::nullopt);

  /// On any platform, with the workers known. Of `options`, only `rpc_timeout`,
  /// `failure_timeout` and the device maps count.
  static std::shared_ptr<Runtime> create(std::unique_ptr<Platform> platform,
                                         std::shared_ptr<Embedder> embedder, MemberList member_list,
                                         const Options& options);

  static std::shared_ptr<Runtime> of(const Reference& reference);

  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Starts serving. Stops, and throws, if a dynamic group refuses this worker.
  void start();

  /// The event is set when the job's work is done and `stop` loses nothing. Call it at most once.
  Event& begin_shutdown();
  /// Waits for that, and stops whatever happens. Raises through the Embedder at the timeout.
  void shut_down(Duration timeout);
  /// Leaves at once, failing whatever is under way. May be called again.
  void stop();

  /// How many of each thing this worker holds, such as "calls" or "contexts". All are 0 at rest.
  std::map<std::string, size_t> counts();

  const Environment& env() const { return env_; }
  Backward& backward() { return *backward_; }
  Observer& observer() { return *observer_; }

  WorkTracker work_tracker;
  Peers peers;
  Barriers barriers;
  MessageCodec codec;
  FlowControl flow;
  DeviceSendQueue send_queue;
  RpcClient client;
  RpcServer server;
  Contexts contexts;
  References references;
  StepExecutor step_executor;
  TensorClient tensor_client;
  TensorServer tensor_server;

 private:
  Runtime(std::unique_ptr<Platform> platform, std::shared_ptr<Embedder> embedder,
          MemberList member_list, const Options& options);
  void close_store();

  const std::unique_ptr<Backward> backward_;  // behind a pointer, since its headers are slow
  const std::unique_ptr<Observer> observer_;
  DynamicJoin dynamic_join_;
  Shutdown shutdown_;
  DynamicLeave dynamic_leave_;
  std::atomic<bool> shutting_down_ = false;
  std::atomic<bool> stopping_ = false;

  Mutex store_mutex_;
  std::shared_ptr<void> store_ GUARDED_BY(store_mutex_);
};

}  // namespace gradwire
