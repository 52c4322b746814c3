#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/text.h"
#include "runtime/runtime.h"
#include "simulation/node.h"

namespace gradwire::simulation {

/// Simulated workers w0, w1... for a test that directs them itself. They have no timeouts.
class SimFixture {
 public:
  using InvocationPtr = std::shared_ptr<Invocation>;
  using Function = std::function<void(Runtime&, const InvocationPtr&)>;

  /// Every call, to any worker, runs `function`.
  SimFixture(PeerId size, bool dynamic, Function function, uint64_t seed = 1)
      : world(seed), dynamic_(dynamic), function_(std::move(function)) {
    for (PeerId id = 0; id < size; ++id) {
      members.push_back({id, static_cast<int>(id), concat("w", id),
                         nodes.emplace_back(world, nodes, id).address()});
    }
  }
  SimFixture(const SimFixture&) = delete;
  SimFixture& operator=(const SimFixture&) = delete;
  ~SimFixture() {
    for (const auto& worker : workers_) worker->runtime->stop();
    settle();
  }

  /// Makes the worker `id`, which has yet to start.
  Runtime& create(PeerId id) {
    MemberList member_list{id, members, dynamic_};
    if (dynamic_) member_list.members.resize(id + 1);
    const auto& worker = workers_.emplace_back(std::make_shared<SimWorker>(function_));
    worker->runtime = Runtime::create(
        nodes[id].platform(), std::make_shared<QuietEmbedder>(), std::move(member_list),
        {.rpc_timeout = Timeout::zero(), .failure_timeout = Timeout::zero()});
    worker->runtime->server.set_runner(Request::Language::kCrossLanguage, worker);
    return *worker->runtime;
  }
  Runtime& start(PeerId id) {
    Runtime& runtime = create(id);
    runtime.start();
    return runtime;
  }

  /// Lets all happen that is under way.
  void settle() { world.run_for(std::chrono::seconds(1)); }

  World world;
  Nodes nodes;
  std::vector<Member> members;

 private:
  struct QuietEmbedder final : Embedder {
    void warn(const std::string& /*message*/) override {}
  };
  struct SimWorker final : Runner {
    explicit SimWorker(const Function& function) : function(function) {}
    void run(const InvocationPtr& invocation) override { function(*runtime, invocation); }

    const Function& function;
    std::shared_ptr<Runtime> runtime;
  };

  const bool dynamic_;
  const Function function_;
  std::vector<std::shared_ptr<SimWorker>> workers_;
};

}  // namespace gradwire::simulation
